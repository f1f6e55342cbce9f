"""Finding, among many uses of one allocation's views, the latest on each strand that meets a view.

Entries are kept in trees, whose every branch knows where its entries lie and how recent they are on
each strand. A search passes over a branch that lies elsewhere, or that has nothing later than what
has been found. The trees never change shape: new entries gather in a list, a full list becomes a
tree, and a full level of trees becomes one tree of the next level, without what no longer matters.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, Protocol, TypeVar

from millstream.memory.history.footprints import Footprint, union

_FAN_OUT = 8
_MOST_STRANDS = 4  # A branch with entries on more strands than this doesn't list them.


class Indexed(Protocol):
    footprint: Footprint
    strand: Hashable
    id: int

    def is_current(self) -> bool:
        """Whether no later use of the same view has taken its place."""

    def is_spent(self) -> bool: ...


T = TypeVar("T", bound=Indexed)

_footprint = operator.attrgetter("footprint")
_id = operator.attrgetter("id")


class _Branch(Generic[T]):
    __slots__ = ("children", "footprint", "id", "latest")

    def __init__(self, children: "list[T | _Branch[T]]") -> None:
        self.children = sorted(children, key=_id, reverse=True)
        self.id: int = self.children[0].id
        self.footprint: Footprint = union([child.footprint for child in children])
        self.latest: dict[Hashable, int] | None = _latest_by_strand(children)


def _latest_by_strand(children: list[T | _Branch[T]]) -> dict[Hashable, int] | None:
    latest: dict[Hashable, int] = {}
    for child in children:
        own = child.latest if isinstance(child, _Branch) else {child.strand: child.id}
        if own is None:
            return None
        for strand, number in own.items():
            latest[strand] = max(number, latest.get(strand, 0))
    return latest if len(latest) <= _MOST_STRANDS else None


class AccessIndex(Generic[T]):
    """Each change adds before it removes, so one that is interrupted only leaves duplicates."""

    def __init__(self) -> None:
        self._recent: list[T] = []
        self._strands: set[Hashable] = set()  # Of all its entries so far, up to two.
        self._levels: list[list[T | _Branch[T]]] = []

    def __iter__(self) -> Iterator[T]:
        entries = [*self._recent, *(each for level in self._levels for each in _leaves(level))]
        return (entry for entry in entries if entry.is_current())

    def is_only_of(self, strand: Hashable) -> bool:
        return self._strands <= {strand}

    def add(self, entry: T) -> None:
        if len(self._strands) < 2:
            self._strands.add(entry.strand)
        self._recent.append(entry)
        if len(self._recent) > 2 * _FAN_OUT:
            self._plant(self._recent, 0)
            self._recent = []

    def search(
        self, where: Footprint, found: dict[Hashable, int], visit: Callable[[T], None]
    ) -> None:
        """Visit the entries that meet `where` and are later than `found` has for their strand.

        `visit` may raise the numbers in `found`, to say that earlier ones are of no interest.
        """
        self._recent = [entry for entry in self._recent if entry.is_current()]
        for entry in reversed(self._recent):
            if entry.id > found.get(entry.strand, 0) and entry.footprint.meets(where):
                visit(entry)
        for level in self._levels:
            _search(level, where, found, visit)

    def _plant(self, entries: list[T], height: int) -> None:
        items: list[T | _Branch[T]] = [each for each in entries if _matters(each)]
        items.sort(key=_footprint)
        while len(items) > 1:
            items = [_Branch(items[at : at + _FAN_OUT]) for at in range(0, len(items), _FAN_OUT)]
        if height == len(self._levels):
            self._levels.append([])
        level = self._levels[height]
        level[:0] = items
        if len(level) >= _FAN_OUT:
            self._plant(list(_leaves(level)), height + 1)
            level.clear()


def _matters(entry: Indexed) -> bool:
    return entry.is_current() and not entry.is_spent()


def _leaves(items: list[T | _Branch[T]]) -> Iterator[T]:
    for item in items:
        if isinstance(item, _Branch):
            yield from _leaves(item.children)
        else:
            yield item


def _search(
    items: list[T | _Branch[T]],
    where: Footprint,
    found: dict[Hashable, int],
    visit: Callable[[T], None],
) -> None:
    """Also removes what it finds not to matter, so that no later search comes that way."""
    for item in list(items):
        if not item.footprint.meets(where):
            continue
        if isinstance(item, _Branch):
            latest = item.latest
            if latest is None or any(
                last > found.get(strand, 0) for strand, last in latest.items()
            ):
                _search(item.children, where, found, visit)
                if not item.children:
                    items.remove(item)
        elif not _matters(item):
            items.remove(item)
        elif item.id > found.get(item.strand, 0):
            visit(item)
