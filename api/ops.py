"""The built-in ops: NumPy's names, arguments and results, and PyTorch's where NumPy has none."""

from millstream.kernels.ops import *  # noqa: F403
from millstream.kernels.ops import __all__ as __all__
