"""The built-in ops."""

from typing import TYPE_CHECKING

from millstream.kernels.ops.activations import *  # noqa: F403
from millstream.kernels.ops.choosing import *  # noqa: F403
from millstream.kernels.ops.copying import *  # noqa: F403
from millstream.kernels.ops.creation import *  # noqa: F403
from millstream.kernels.ops.elementwise import *  # noqa: F403
from millstream.kernels.ops.indexing import *  # noqa: F403
from millstream.kernels.ops.joining import *  # noqa: F403
from millstream.kernels.ops.normalizing import *  # noqa: F403
from millstream.kernels.ops.products import *  # noqa: F403
from millstream.kernels.ops.reductions import *  # noqa: F403
from millstream.kernels.ops.scattering import *  # noqa: F403
from millstream.kernels.ops.searching import *  # noqa: F403
from millstream.kernels.ops.viewing import *  # noqa: F403

if not TYPE_CHECKING:
    __all__ = sorted(name for name, member in globals().items() if callable(member))
