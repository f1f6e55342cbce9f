"""Where a device's memory comes from, and the little that the runtime does with its arrays."""

import contextlib
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from millstream.base.errors import DTypeError
from millstream.memory.capacity import usable_memory
from millstream.memory.layout import Layout, layout_like, layout_of
from millstream.memory.spec import as_dtype, bfloat16, has_padding, round_up

Array: TypeAlias = Any
"""A device's native array: NumPy's on the CPU."""

HostArray: TypeAlias = NDArray[Any]

Wait: TypeAlias = Callable[[], None]
"""Blocks until some work on the device is over, and so is not for the loop's thread."""


class Allocator(Protocol):
    """Segments are opaque to the pool. An array keeps its segment's memory alive.

    If a new segment may still be in use outside the pool, the allocator also has a method
    `unready(segment)`, which returns a `Wait` for those users, or None once they have ended.
    """

    on_host: bool  # Whether native arrays are NumPy's.
    shares_memory: bool  # Whether `to_host` gives a view, and so never blocks.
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

    def guard(
        self, name: str, run: Callable[..., Any], needs_out: bool, written: Sequence[int]
    ) -> Callable[..., Any]:
        """A user's function of native arrays, with its slips caught. Not asked if `on_host`.

        Unless `needs_out`, the function may return its results instead of taking `out=`. It may
        change only the operands that are `written`.
        """

    def adopt(self, source: object) -> "Foreign":
        """Describe a caller's array as a segment, without a copy."""

    def queued(self) -> Wait | None:
        """A wait for the work that the caller has itself queued on the device so far."""

    def alias(self, array: Array) -> tuple[Array, object]:
        """An array of a program's own over the same elements, and what its views all keep alive."""

    def native(self, array: Array) -> Array:
        """The array, if it is one that the device's own library takes. Otherwise raises."""

    def replicate(self, arrays: Sequence[Array]) -> list[Array]:
        """Copies, outside the pool, of some arrays of one allocation, laid out as those are."""

    def to_host(self, array: Array) -> HostArray:
        """A NumPy array of the values."""

    def download(self, array: Array) -> HostArray:
        """A copy with its axes in the same order, which is filled once the task has completed."""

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

    def unfinished(self) -> Wait | None:
        """See `Allocator.queued`."""


_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
# On macOS, pages that are only "not needed" still count against the process.
_RELEASE = getattr(mmap, "MADV_FREE_REUSABLE", None) or getattr(mmap, "MADV_DONTNEED", None)


class _Base(np.ndarray[Any, Any]):
    """NumPy shortens a chain of bases, but not past one whose own base is of another type."""


class HostAllocator:
    """Anonymous memory maps, whose pages the system commits only when they are first touched."""

    on_host = shares_memory = True
    can_discard = _RELEASE is not None

    def capacity(self) -> int:
        return usable_memory()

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
        if length > 0 and _RELEASE is not None:
            segment.madvise(_RELEASE, start, length)

    def array(self, segment: Any, offset: int, layout: Layout) -> HostArray:
        return np.ndarray(layout.shape, layout.dtype, segment, offset, layout.strides)

    def expresses(self, layout: Layout) -> bool:
        return True

    def guard(
        self, name: str, run: Callable[..., object], needs_out: bool, written: Sequence[int]
    ) -> Callable[..., Any]:
        return run

    def adopt(self, source: object) -> Foreign:
        try:
            values = readable(source)
            return _HostMemory(values if isinstance(values, np.ndarray) else np.from_dlpack(values))
        except DTypeError:
            raise
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise DTypeError(
                f"Can't wrap this {type(source).__name__} without a copy ({error}). Pass a NumPy "
                "array or a DLPack object in host memory, or copy it in with stream.upload()."
            ) from error

    def queued(self) -> Wait | None:
        return None

    def alias(self, array: HostArray) -> tuple[HostArray, object]:
        base = array.view(_Base).view()
        return base.view(np.ndarray), base

    def native(self, array: HostArray) -> HostArray:
        return array

    def replicate(self, arrays: Sequence[HostArray]) -> list[HostArray]:
        if len(arrays) == 1 and arrays[0].flags.forc:
            return [host_copy(arrays[0])]
        bounds = [np.lib.array_utils.byte_bounds(each) for each in arrays]
        start = min(low for low, _ in bounds) // _CACHE_LINE * _CACHE_LINE
        # The gaps of a strided array cost nothing, since no page is committed until it is touched.
        memory = np.zeros(max(high for _, high in bounds) - start, np.uint8)
        copies = [
            np.ndarray(each.shape, each.dtype, memory, each.ctypes.data - start, each.strides)
            for each in arrays
        ]
        for copy, array in zip(copies, arrays, strict=True):
            copy[...] = array
        return copies

    def to_host(self, array: HostArray) -> HostArray:
        return array

    def download(self, array: HostArray) -> HostArray:
        return host_copy(array)

    def from_host(self, target: HostArray, values: HostArray) -> None:
        target[...] = values

    copy = from_host

    def zero(self, array: HostArray) -> None:
        array[...] = np.zeros((), array.dtype)


def host_copy(array: HostArray) -> HostArray:
    """A copy in the same order. NumPy's own would leave old bytes of the heap in any padding."""
    if not has_padding(array.dtype):
        return array.copy("K")
    layout = layout_like(array)
    copy = np.ndarray(layout.shape, layout.dtype, bytearray(layout.nbytes), 0, layout.strides)
    copy[...] = array
    return copy


def readable(values: object) -> Any:
    """The values, or a NumPy view of a bfloat16 tensor, which PyTorch doesn't give by itself."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(values, torch.Tensor) and values.dtype == torch.bfloat16:
        return values.detach().view(torch.int16).numpy().view(bfloat16())
    return values


class _HostMemory:
    """The bytes that a NumPy array spans."""

    def __init__(self, source: HostArray) -> None:
        self.layout = layout_of(source.shape, as_dtype(source.dtype), source.strides)
        self.address = source.ctypes.data + self.layout.low
        # Elements that share bytes, as a broadcast array's do, can't each be written.
        self.writable = source.flags.writeable and not self.layout.repeats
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
