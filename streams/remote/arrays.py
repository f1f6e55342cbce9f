"""Pickling NumPy's arrays as raw bytes, which can then travel beside the pickle.

An array keeps its order of axes in memory, since that decides how a sum is rounded. Arrays that a
function is to write keep overlapping each other, and its other arguments, as on a thread.
"""

import ctypes
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# Importing this from memory/ would slow a worker's start.
HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_MOST_WORK = 10_000  # For telling whether two arrays overlap. Beyond it, they are taken to.


class Span:
    """Bytes that one array or several lie in."""

    def __init__(self, raw: HostArray) -> None:
        self.buffer = pickle.PickleBuffer(raw.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return memoryview, (self.buffer,)


class Placed(NamedTuple):
    """An array, and where it is in its span."""

    array: HostArray
    span: Span
    offset: int
    strides: tuple[int, ...]

    def reduce(self) -> tuple[Any, ...]:
        return _view, (self.span, *self._form(), self.array.flags.writeable)

    def copy_back(self, raw: memoryview) -> None:
        """`raw` is what has become of its span."""
        self.array[...] = _view(raw, *self._form(), False)

    def _form(self) -> tuple[tuple[int, ...], np.dtype[Any], int, tuple[int, ...]]:
        return self.array.shape, self.array.dtype, self.offset, self.strides


def _view(
    raw: memoryview,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    strides: tuple[int, ...],
    writable: bool,
) -> HostArray:
    # Through `frombuffer`, which holds on to the view, so that the memory is seen to be in use.
    array = np.ndarray(shape, dtype, np.frombuffer(raw, np.uint8), offset, strides)
    if not writable:
        array.flags.writeable = False
    return array


def place(array: HostArray) -> Placed:
    """In a span of its own, with no gaps."""
    # As raw bytes, or a copy's padding between fields would hold old bytes of the heap.
    packed = array.view(f"V{array.itemsize}")
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    if not packed.transpose(axes).flags.c_contiguous:
        packed = packed.copy("K")
    return Placed(array, Span(packed.ravel("K").view(np.uint8)), 0, packed.strides)


def place_written(written: Sequence[HostArray], only_read: Sequence[HostArray]) -> list[Placed]:
    """The arrays to be written, and those of the others that overlap one."""
    groups: list[list[HostArray]] = []
    for position, array in enumerate([*written, *only_read]):
        met = [group for group in groups if any(_overlap(array, each) for each in group)]
        if array.nbytes and (met or position < len(written)):
            groups = [group for group in groups if not any(group is each for each in met)]
            groups.append([array, *(each for group in met for each in group)])
    return [placed for group in groups for placed in _place_together(group)]


def _overlap(first: HostArray, second: HostArray) -> bool:
    return bool(np.may_share_memory(first, second, _MOST_WORK))  # type: ignore[arg-type]


def _place_together(arrays: list[HostArray]) -> list[Placed]:
    if len(arrays) == 1:
        return [place(arrays[0])]
    lows, highs = zip(*map(np.lib.array_utils.byte_bounds, arrays), strict=True)
    low = min(lows)
    span = Span(np.frombuffer((ctypes.c_char * (max(highs) - low)).from_address(low), np.uint8))
    return [Placed(each, span, each.ctypes.data - low, each.strides) for each in arrays]


def owner_of(array: HostArray) -> HostArray:
    """What it is a view of, if that arrives with the layout that it has here. Otherwise itself."""
    base = array.base
    if type(base) is not np.ndarray or not array.nbytes:
        return array
    is_dense = base.flags.forc or (base.flags.owndata and not base.dtype.hasobject)
    return base if is_dense and (base.dtype == array.dtype or not base.dtype.hasobject) else array


def reduce_view(array: HostArray, owner: HostArray) -> tuple[Any, ...]:
    form = array.shape, array.dtype, array.ctypes.data - owner.ctypes.data, array.strides
    return _view_of, (owner, *form, array.flags.writeable)


def _view_of(
    owner: HostArray,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    strides: tuple[int, ...],
    writable: bool,
) -> HostArray:
    flat = owner.ravel("K")
    if not dtype.hasobject:
        return _view(flat.view(np.uint8).data, shape, dtype, offset, strides, writable)
    view: HostArray = np.ndarray(shape, owner.dtype, flat, offset, strides)
    view.flags.writeable &= writable
    return view
