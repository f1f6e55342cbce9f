"""The uses of an allocation's views, when those are too many to look at one by one."""

import sys
from collections.abc import Hashable
from typing import Any, Protocol

from millstream.memory.history.access_index import AccessIndex
from millstream.memory.history.footprints import Footprint


class Indexable(Protocol):
    """A region of `history`. The users are its too."""

    writer: Any
    readers: dict[Hashable, Any]

    def footprint(self) -> Footprint: ...


class _Use:
    __slots__ = ("footprint", "id", "region", "strand", "user", "wrote")

    def __init__(self, user: Any, region: Any, wrote: bool) -> None:
        self.user = user
        self.region = region
        self.wrote = wrote
        self.footprint: Footprint = region.footprint()
        self.strand: Hashable = user.strand
        self.id: int = user.id

    def is_current(self) -> bool:
        region = self.region
        return (region.writer if self.wrote else region.readers.get(self.strand)) is self.user

    def is_spent(self) -> bool:
        return bool(self.user.spent)


class ViewIndex:
    def __init__(self) -> None:
        self._reads, self._writes = AccessIndex[_Use](), AccessIndex[_Use]()

    def add(self, accesses: list[Any]) -> None:
        for user, region, wrote in accesses:
            (self._writes if wrote else self._reads).add(_Use(user, region, wrote))

    def is_only_of(self, strand: Hashable) -> bool:
        return self._reads.is_only_of(strand) and self._writes.is_only_of(strand)

    def conflicts(self, strand: Hashable, region: Indexable, writing: bool) -> list[Any]:
        """The latest user on each other strand that this access conflicts with."""
        numbers: dict[Hashable, int] = {strand: sys.maxsize}
        latest: dict[Hashable, Any] = {}

        def visit(use: _Use) -> None:
            if use.region.overlaps(region):
                numbers[use.strand], latest[use.strand] = use.id, use.user

        for index in (self._writes, self._reads) if writing else (self._writes,):
            index.search(region.footprint(), numbers, visit)
        return list(latest.values())

    def accesses(self) -> list[Any]:
        return [(use.user, use.region, use.wrote) for use in (*self._writes, *self._reads)]

    def users_within(self, where: Footprint) -> list[Any]:
        uses: list[_Use] = []
        for index in (self._writes, self._reads):
            index.search(where, {}, uses.append)
        return [use.user for use in uses]
