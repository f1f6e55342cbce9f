"""The uses of an allocation's views, when those are too many to look at one by one."""

import sys
from collections.abc import Hashable
from typing import Any, Protocol

from millstream.memory.history.access_index import AccessIndex
from millstream.memory.history.footprints import Footprint

_CROWD = 32  # Below this size a collection isn't worth sweeping.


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
    """The latest run of uses on one strand is only listed, and is indexed once another comes."""

    def __init__(self, accesses: list[Any]) -> None:
        self._reads, self._writes = AccessIndex[_Use](), AccessIndex[_Use]()
        # The views that `_strand` has used, from `_since` on.
        self._run: dict[Indexable, None] = {}
        self._strand: Hashable = None
        self._since = 0
        self._crowd = _CROWD
        self._alone = False  # Whether nothing that is indexed can conflict with `_strand`.
        self._add(accesses)

    def conflicts(self, strand: Hashable, region: Indexable, writing: bool) -> list[Any]:
        """The latest user on each other strand that this access conflicts with."""
        if strand is not self._strand:
            self._end_run()
        elif self._alone:
            return []
        numbers: dict[Hashable, int] = {strand: sys.maxsize}
        latest: dict[Hashable, Any] = {}

        def visit(use: _Use) -> None:
            if use.region.overlaps(region):
                numbers[use.strand], latest[use.strand] = use.id, use.user

        for index in (self._writes, self._reads) if writing else (self._writes,):
            index.search(region.footprint(), numbers, visit)
        return list(latest.values())

    def note(self, user: Any, strand: Hashable, region: Indexable) -> None:
        if strand is not self._strand:
            self._end_run()
            self._since = user.id
            self._alone = self._reads.is_only_of(strand) and self._writes.is_only_of(strand)
            self._strand = strand
        if len(self._run) > self._crowd:
            self._run = {each: None for user, each, _ in self._run_accesses() if not user.spent}
            self._crowd = max(_CROWD, 2 * len(self._run))
        self._run[region] = None

    def accesses(self) -> list[Any]:
        uses = (*self._writes, *self._reads)
        return [(use.user, use.region, use.wrote) for use in uses] + self._run_accesses()

    def users_within(self, where: Footprint) -> list[Any]:
        self._end_run()
        uses: list[_Use] = []
        for index in (self._writes, self._reads):
            index.search(where, {}, uses.append)
        return [use.user for use in uses]

    def _run_accesses(self) -> list[Any]:
        return [
            (user, region, wrote)
            for region in self._run
            for user, wrote in ((region.writer, True), (region.readers.get(self._strand), False))
            if user is not None and user.id >= self._since
        ]

    def _end_run(self) -> None:
        self._add(self._run_accesses())
        self._run, self._strand = {}, None

    def _add(self, accesses: list[Any]) -> None:
        for user, region, wrote in accesses:
            (self._writes if wrote else self._reads).add(_Use(user, region, wrote))
