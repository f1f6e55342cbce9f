"""PyTorch implementations of the built-in ops. Importing this registers them.

Each gives NumPy's dtypes and results, and leaves to the CPU the operands for which it couldn't.
"""

from millstream.scheduler.pytorch.ops import (  # noqa: F401
    arranging,
    elementwise,
    indexing,
    layers,
    reductions,
    searching,
    ufuncs,
)
