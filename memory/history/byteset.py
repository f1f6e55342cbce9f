"""Exact sets of bytes, for strided views whose extents interleave."""

import contextlib
import functools
from typing import TYPE_CHECKING, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from millstream.memory.history.footprints import ENDLESS, Footprint

if TYPE_CHECKING:  # The native core, which defines it, imports this module.
    from millstream.memory.core import Layout


@attrs.frozen(eq=False)
class ByteSet:
    """Disjoint ranges, as their sorted edges: a byte is in if an odd number of them are <= it."""

    edges: NDArray[np.int64]

    @classmethod
    def everything(cls) -> Self:
        return cls(np.array([0, ENDLESS], np.int64))

    @classmethod
    def of(cls, layout: "Layout", offset: int) -> Self:
        if not layout.size:
            return cls(np.empty(0, np.int64))
        if layout.pattern is not None:
            return cls(layout.pattern.edges + offset)
        width = layout.dtype.itemsize
        starts = np.array([offset + layout.low], np.int64)
        for stride, length in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
            if stride <= width:
                width += stride * (length - 1)
            else:
                starts = np.add.outer(np.arange(length) * stride, starts).ravel()
        starts.sort()
        gap = starts[1:] > starts[:-1] + width
        first, last = starts[np.r_[True, gap]], starts[np.r_[gap, True]]
        return cls(np.column_stack([first, last + width]).ravel())

    def __len__(self) -> int:
        return int((self.edges[1::2] - self.edges[::2]).sum())

    def __and__(self, other: Self) -> Self:
        return self._combine(other, inside_other=True)

    def __sub__(self, other: Self) -> Self:
        return self._combine(other, inside_other=False)

    def _combine(self, other: Self, *, inside_other: bool) -> Self:
        points = np.sort(np.concatenate([self.edges, other.edges]))
        kept = self._holds(points) & (other._holds(points) == inside_other)
        return type(self)(points[np.diff(kept, prepend=False)])

    def _holds(self, points: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (np.searchsorted(self.edges, points, side="right") % 2).astype(bool)


class _Phantom:
    """An array's addresses with no memory behind them, which is all that NumPy's solver reads."""

    def __init__(self, layout: "Layout", offset: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (2**46 + offset, True),
            "shape": layout.shape,
            "strides": layout.strides,
            "typestr": f"|S{layout.dtype.itemsize}",  # NumPy 2.1.0 crashes on a bare "V".
        }


@functools.lru_cache(maxsize=4096)
def overlap(first: "Layout", second: "Layout", distance: int) -> bool:
    """Whether two layouts share a byte, when the second starts `distance` after the first."""
    if first.high <= second.low + distance or second.high + distance <= first.low:
        return False
    if not (first.size and second.size):
        return False
    if first.contiguous and second.contiguous:
        return True
    if not Footprint.of(first, 0).meets(Footprint.of(second, distance)):
        return False
    if first.pattern is None and second.pattern is None:
        with contextlib.suppress(np.exceptions.TooHardError):
            phantoms = _Phantom(first, 0), _Phantom(second, distance)
            return bool(np.shares_memory(*phantoms, max_work=100_000))  # type: ignore[arg-type]
    return bool(ByteSet.of(first, 0) & ByteSet.of(second, distance))
