"""The built-in ops."""

from millstream.kernels.ops.copying import atomic_clean, copy
from millstream.kernels.ops.elementwise import add, divide, greater, multiply, subtract

__all__ = ["add", "atomic_clean", "copy", "divide", "greater", "multiply", "subtract"]
