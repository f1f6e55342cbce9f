import os

# SciPy reads it when it is first imported, which may be by way of another library.
os.environ["SCIPY_ARRAY_API"] = "1"
