"""PyTorch implementations of the built-in ops. Importing this registers them.

Each gives NumPy's dtypes and results, and leaves to the CPU the operands for which it couldn't.
"""

from millstream.scheduler.backends.pytorch.ops import (  # noqa: F401
    arrange,
    elementwise,
    index,
    layers,
    reductions,
    search,
    ufuncs,
)
