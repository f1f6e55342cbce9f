"""Plain functions that run elsewhere: in a queue's own processes, or on a caller's executor.

A worker process imports `child` as it starts, so what that imports is kept light: not NumPy, and
nothing of the engine.
"""
