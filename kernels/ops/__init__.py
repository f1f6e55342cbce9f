"""The built-in ops."""

from typing import TYPE_CHECKING, Any

from millstream.kernels.ops import (
    docstrings,
    index,
    numeric,
    operators,
    protocols,
    recipes,
    renewals,
)
from millstream.kernels.ops import fft as fft
from millstream.kernels.ops import linalg as linalg
from millstream.kernels.ops.activations import *  # noqa: F403
from millstream.kernels.ops.arrange import *  # noqa: F403
from millstream.kernels.ops.choose import *  # noqa: F403
from millstream.kernels.ops.copies import *  # noqa: F403
from millstream.kernels.ops.creation import *  # noqa: F403
from millstream.kernels.ops.einstein import *  # noqa: F403
from millstream.kernels.ops.elementwise import *  # noqa: F403
from millstream.kernels.ops.index import *  # noqa: F403
from millstream.kernels.ops.join import *  # noqa: F403
from millstream.kernels.ops.norms import *  # noqa: F403
from millstream.kernels.ops.numeric import *  # noqa: F403
from millstream.kernels.ops.products import *  # noqa: F403
from millstream.kernels.ops.reductions import *  # noqa: F403
from millstream.kernels.ops.scatter import *  # noqa: F403
from millstream.kernels.ops.search import *  # noqa: F403
from millstream.kernels.ops.statistics import *  # noqa: F403
from millstream.kernels.ops.views import *  # noqa: F403

# Every op is callable, but so are the classes and the private helpers that come with the stars.
_ops: dict[str, Any] = {
    name: member for name, member in globals().items() if callable(member) and name[0].islower()
} | {"fft": fft, "linalg": linalg}

# What buffers need of the ops. They are in a lower layer, and so find these as they find an op.
_array_ufunc = protocols.Ufuncs(_ops).call
_array_function = protocols.Functions(_ops).call
_by_numpys = protocols.as_they_are(_ops)
_assign = index.assign
_power = operators.power
of_scalars = operators.OF_SCALARS
_imag = numeric.imag.copying
_follow_reshape = renewals.reshape
_follow_astype = renewals.astype
_follow_if_real = renewals.if_real
docstrings.document_methods(_ops)
recipes.attach(_ops)


def _array_namespace(buffer: Any, api_version: str | None) -> Any:
    from millstream.kernels.ops import array_api  # Few programs need it.

    return array_api.namespace_of(buffer.device, api_version)


if not TYPE_CHECKING:
    __all__ = sorted(_ops)
