"""An index of things by the range of bytes that each spans."""

import bisect
import operator
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar


class Extent(Protocol):
    @property
    def low(self) -> int: ...

    @property
    def high(self) -> int: ...


T = TypeVar("T", bound=Extent)
_low = operator.attrgetter("low")


class Extents(Generic[T]):
    """Shelved by width, so that one wide range doesn't widen the search among the narrow ones."""

    def __init__(self) -> None:
        self._shelves: dict[int, list[T]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._shelves.values()))

    def __iter__(self) -> Iterator[T]:
        return iter([item for shelf in self._shelves.values() for item in shelf])

    def add(self, item: T) -> None:
        bisect.insort(self._shelves.setdefault(_width_bound(item), []), item, key=_low)

    def remove(self, item: T) -> None:
        shelf = self._shelves[_width_bound(item)]
        del shelf[shelf.index(item, bisect.bisect_left(shelf, item.low, key=_low))]

    def meeting(self, extent: Extent) -> list[T]:
        low, high = extent.low, extent.high
        found: list[T] = []
        for width, shelf in self._shelves.items():
            first = bisect.bisect_right(shelf, low - width, key=_low)
            last = bisect.bisect_left(shelf, high, key=_low)
            found += [item for item in shelf[first:last] if item.high > low]
        return found


def _width_bound(item: Extent) -> int:
    return 1 << (item.high - item.low).bit_length()
