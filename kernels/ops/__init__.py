"""The built-in ops."""

from typing import TYPE_CHECKING, Any

from millstream.kernels.ops import documenting, following, numeric, operators, protocols
from millstream.kernels.ops import fft as fft
from millstream.kernels.ops import linalg as linalg
from millstream.kernels.ops.activations import *  # noqa: F403
from millstream.kernels.ops.arranging import *  # noqa: F403
from millstream.kernels.ops.choosing import *  # noqa: F403
from millstream.kernels.ops.copying import *  # noqa: F403
from millstream.kernels.ops.creation import *  # noqa: F403
from millstream.kernels.ops.einstein import *  # noqa: F403
from millstream.kernels.ops.elementwise import *  # noqa: F403
from millstream.kernels.ops.indexing import *  # noqa: F403
from millstream.kernels.ops.joining import *  # noqa: F403
from millstream.kernels.ops.normalizing import *  # noqa: F403
from millstream.kernels.ops.numeric import *  # noqa: F403
from millstream.kernels.ops.products import *  # noqa: F403
from millstream.kernels.ops.reductions import *  # noqa: F403
from millstream.kernels.ops.scattering import *  # noqa: F403
from millstream.kernels.ops.searching import *  # noqa: F403
from millstream.kernels.ops.viewing import *  # noqa: F403

# Every op is callable, but so are the classes and the private helpers that come with the stars.
_ops: dict[str, Any] = {
    name: member for name, member in globals().items() if callable(member) and name[0].islower()
} | {"fft": fft, "linalg": linalg}

# What buffers need of the ops. They are in a lower layer, and so find these as they find an op.
_array_ufunc = protocols.Ufuncs(_ops).call
_array_function = protocols.Functions(_ops).call
_power = operators.power
of_scalars = operators.OF_SCALARS
_imag = numeric.imag.launch
_follow_reshape = following.reshape
_follow_astype = following.astype
_follow_if_real = following.if_real
documenting.document_methods(_ops)

if not TYPE_CHECKING:
    __all__ = sorted(_ops)
