"""Memory for a simulation on shapes alone, which is counted but holds no values."""

import mmap
import sys
from typing import Any

import numpy as np

from millstream.memory.allocator import HostAllocator, HostArray
from millstream.memory.layout import Layout

# Without it, Linux refuses a mapping larger than its memory even if no page is ever touched.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class ShapesAllocator(HostAllocator):
    """Lays every array over one mapping, which costs nothing while nothing writes to it."""

    can_discard = True

    def __init__(self) -> None:
        self._pages = _map(mmap.PAGESIZE)

    def capacity(self) -> int:
        return 1 << 62

    def reserve(self, nbytes: int) -> Any:
        return None

    def discard(self, segment: object, offset: int, nbytes: int) -> None:
        pass

    def array(self, segment: object, offset: int, layout: Layout) -> HostArray:
        if layout.high - layout.low > len(self._pages):
            self._pages = _map(2 * (layout.high - layout.low))
        return super().array(self._pages, -layout.low, layout)

    def download(self, array: HostArray) -> HostArray:
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)

    def from_host(self, target: HostArray, values: HostArray) -> None:
        pass

    copy = from_host

    def zero(self, array: HostArray) -> None:
        pass


def _map(nbytes: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
