"""NumPy's own names on buffers: `np.exp(buffer)` and its like call the op of that name."""

from millstream.kernels.ops.protocols.functions import Functions, as_they_are
from millstream.kernels.ops.protocols.ufuncs import Ufuncs

__all__ = ["Functions", "Ufuncs", "as_they_are"]
