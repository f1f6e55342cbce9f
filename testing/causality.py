"""Which steps of a run had to come in the order that they did, and which only happened to."""

from collections.abc import Hashable, Iterable, Iterator

import attrs


@attrs.define(eq=False)
class Footprint:
    """What a step touched. Two steps commute unless one wrote what the other read or wrote."""

    index: int  # Among the run's steps.
    reads: set[Hashable] = attrs.field(factory=set)
    writes: set[Hashable] = attrs.field(factory=set)
    past: int = 0  # A bit for each step that comes before it in every equivalent run.
    races: list[int] = attrs.field(factory=list)  # Earlier steps that it could have overtaken.
    preempts: bool = False  # Whether it can take other steps off offer.

    def commutes_with(self, other: "Footprint") -> bool:
        return (
            self.writes.isdisjoint(other.writes)
            and self.writes.isdisjoint(other.reads)
            and self.reads.isdisjoint(other.writes)
        )

    def follows(self, index: int) -> bool:
        return bool(self.past >> index & 1)


class Causality:
    """The happens-before order of one run, built a step at a time."""

    def __init__(self) -> None:
        self._writers: dict[Hashable, Footprint] = {}
        self._readers: dict[Hashable, list[Footprint]] = {}  # Since the last write.
        self._count = 0
        self._floor = 0

    def begin(self) -> Footprint:
        self._count += 1
        return Footprint(self._count - 1)

    def barrier(self) -> None:
        """All steps so far come before all that follow."""
        self._floor = (1 << self._count) - 1

    def end(self, footprint: Footprint, causes: Iterable[Footprint]) -> None:
        """Place a step after those without which it could not have been taken."""
        conflicts = set(self._conflicts(footprint))
        implied = self._floor
        for cause in causes:
            implied |= cause.past | 1 << cause.index
        for other in conflicts:
            implied |= other.past
        footprint.races = sorted(each.index for each in conflicts if not implied >> each.index & 1)
        footprint.past = implied | sum(1 << index for index in footprint.races)
        for thing in footprint.reads:
            self._readers.setdefault(thing, []).append(footprint)
        for thing in footprint.writes:
            self._writers[thing], self._readers[thing] = footprint, []

    def _conflicts(self, footprint: Footprint) -> Iterator[Footprint]:
        for thing in footprint.reads | footprint.writes:
            if thing in self._writers:
                yield self._writers[thing]
        for thing in footprint.writes:
            yield from self._readers.get(thing, ())
