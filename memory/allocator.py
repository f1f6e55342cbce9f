"""Where a device's memory comes from, and the little that the runtime does with its arrays."""

import contextlib
import functools
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from millstream.base.errors import DTypeError
from millstream.memory.spec import Layout, as_dtype, layout_of, round_up

Array: TypeAlias = Any
"""A device's native array: NumPy's on the CPU."""

HostArray: TypeAlias = NDArray[Any]


class Allocator(Protocol):
    """Segments are opaque to the pool. An array keeps its segment's memory alive."""

    on_host: bool  # Whether native arrays are NumPy's.
    can_discard: bool  # Whether part of a segment can be given back.

    def capacity(self) -> int:
        """The most that this process could have."""

    def reserve(self, nbytes: int) -> Any:
        """A new segment, 512-byte aligned. Raises MemoryError."""

    def discard(self, segment: Any, offset: int, nbytes: int) -> None:
        """Give back some or all of a segment, for good."""

    def array(self, segment: Any, offset: int, layout: Layout) -> Array: ...

    def expresses(self, layout: Layout) -> bool:
        """Whether the device's own kernels can take it. If not, `array` gives a stand-in, which
        only the methods here understand."""

    def guard(self, name: str, run: Callable[..., Any], needs_out: bool) -> Callable[..., Any]:
        """A user's function of native arrays, with its slips caught. Not asked if `on_host`.

        Unless `needs_out`, the function may return its results instead of taking `out=`.
        """

    def adopt(self, source: object) -> "Foreign":
        """Describe a caller's array as a segment, without a copy."""

    def to_host(self, array: Array) -> HostArray:
        """A NumPy array of the values, which may or may not share their memory."""

    def download(self, array: Array) -> HostArray:
        """A C-contiguous copy of the values, which holds them once the task has completed."""

    def from_host(self, target: Array, values: HostArray) -> None: ...

    def copy(self, target: Array, source: Array) -> None:
        """Copy between native arrays, casting and broadcasting as needed."""

    def zero(self, array: Array) -> None: ...


class Foreign(Protocol):
    """Memory that a caller owns."""

    segment: Any
    address: int  # Of its lowest byte.
    layout: Layout
    writable: bool

    def unfinished(self) -> Callable[[], None] | None:
        """What blocks until the work that the caller has queued on the device so far is over."""


_HUGE_PAGE = 2 << 20


class HostAllocator:
    """Anonymous memory maps, whose pages the system commits only when they are first touched."""

    on_host = True
    can_discard = hasattr(mmap, "MADV_DONTNEED")

    def capacity(self) -> int:
        limits = [16 << 30]
        with contextlib.suppress(AttributeError, ValueError, OSError):
            limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
        for path in _control_group_limits():
            with contextlib.suppress(ValueError, OSError):
                limits.append(int(path.read_text()))
        return min(limits)

    def reserve(self, nbytes: int) -> mmap.mmap:
        try:
            if sys.platform == "win32":
                return mmap.mmap(-1, nbytes)
            segment = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(str(error)) from None
        if nbytes > _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                segment.madvise(mmap.MADV_HUGEPAGE)
        return segment

    def discard(self, segment: mmap.mmap, offset: int, nbytes: int) -> None:
        start = round_up(offset, mmap.PAGESIZE)
        length = (offset + nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0 and self.can_discard:
            segment.madvise(mmap.MADV_DONTNEED, start, length)

    def array(self, segment: Any, offset: int, layout: Layout) -> HostArray:
        return np.ndarray(layout.shape, layout.dtype, segment, offset, layout.strides)

    def expresses(self, layout: Layout) -> bool:
        return True

    def guard(self, name: str, run: Callable[..., Any], needs_out: bool) -> Callable[..., Any]:
        return run

    def adopt(self, source: object) -> Foreign:
        if isinstance(source, np.ndarray):
            return _HostMemory(source)
        try:
            return _HostMemory(np.from_dlpack(source))  # type: ignore[arg-type]
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise DTypeError(
                f"Can't wrap this {type(source).__name__} without a copy ({error}). Pass a NumPy "
                "array or a DLPack object in host memory, or copy it in with stream.upload()."
            ) from error

    def to_host(self, array: HostArray) -> HostArray:
        return array

    def download(self, array: HostArray) -> HostArray:
        return array.copy()

    def from_host(self, target: HostArray, values: HostArray) -> None:
        target[...] = values

    copy = from_host

    def zero(self, array: HostArray) -> None:
        array[...] = np.zeros((), array.dtype)


class _HostMemory:
    """The bytes that a NumPy array spans."""

    def __init__(self, source: HostArray) -> None:
        self.layout = layout_of(source.shape, as_dtype(source.dtype), source.strides)
        self.address = source.ctypes.data + self.layout.low
        # Elements that share bytes, as a broadcast array's do, can't each be written.
        self.writable = source.flags.writeable and 0 not in self.layout.strides
        nbytes = self.layout.high - self.layout.low
        self.segment = np.asarray(Span(source, self.address, nbytes, source.flags.writeable))

    def unfinished(self) -> None:
        return None


class Span:
    """Bytes within an array's memory, for `np.asarray`."""

    def __init__(self, source: HostArray, address: int, nbytes: int, writable: bool) -> None:
        self._source = source
        self.__array_interface__ = {
            "version": 3,
            "data": (address, not writable),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


@functools.cache
def _control_group_limits() -> list[Path]:
    """The files in which Linux may cap this process's memory."""
    root = Path("/sys/fs/cgroup")
    paths = [root / "memory.max", root / "memory/memory.limit_in_bytes"]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                group = Path(line.removeprefix("0::/"))
                paths += [root / each / "memory.max" for each in (group, *group.parents)]
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]
