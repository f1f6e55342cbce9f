"""The built-in ops: NumPy's names, arguments and results, and PyTorch's where NumPy has none."""

from typing import TYPE_CHECKING

from millstream.kernels.ops import *  # noqa: F403

if not TYPE_CHECKING:  # Type checkers follow the star, and can't read a computed list.
    from millstream.kernels.ops import __all__ as __all__
