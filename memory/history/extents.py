"""An index of things by the bytes that each may cover."""

import bisect
import operator
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from millstream.memory.history.footprints import Footprint


class Extent(Protocol):
    @property
    def footprint(self) -> Footprint: ...


T = TypeVar("T", bound=Extent)
_phase = operator.attrgetter("footprint.phase")


class Extents(Generic[T]):
    """Shelved by period and width, so that one wide item doesn't widen every search."""

    def __init__(self) -> None:
        self._shelves: dict[tuple[int, int], list[T]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._shelves.values()))

    def __iter__(self) -> Iterator[T]:
        return iter([item for shelf in self._shelves.values() for item in shelf])

    def add(self, item: T) -> None:
        bisect.insort(self._shelves.setdefault(_shelf_of(item), []), item, key=_phase)

    def remove(self, item: T) -> None:
        shelf = self._shelves[_shelf_of(item)]
        del shelf[shelf.index(item, bisect.bisect_left(shelf, _phase(item), key=_phase))]
        if not shelf:
            del self._shelves[_shelf_of(item)]

    def meeting(self, where: Footprint) -> list[T]:
        found: list[T] = []
        for (period, width), shelf in self._shelves.items():
            for low, high in _phases_near(where, period, width):
                first = bisect.bisect_left(shelf, low, key=_phase)
                last = bisect.bisect_left(shelf, high, key=_phase)
                found += [item for item in shelf[first:last] if item.footprint.meets(where)]
        return found


def _shelf_of(item: Extent) -> tuple[int, int]:
    return item.footprint.period, 1 << item.footprint.width.bit_length()


def _phases_near(where: Footprint, period: int, width: int) -> list[tuple[int, int]]:
    """The ranges of phases in which an item of this period, and no wider, may meet `where`."""
    if not period:
        return [(where.low - width, where.high)]
    if where.period % period or where.width + width >= period:
        return [(0, period)]
    low = (where.phase - width) % period
    high = low + width + where.width
    return [(low, high), (0, high - period)]
