"""Explicit ordering: would this submit race with an earlier task?

It does if they conflict, and neither waits nor the host's having observed the earlier one order
them. The check is all that explicit ordering adds: the core still waits for every conflict, which
in a program that passes costs nothing.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from millstream.base.errors import RaceError
from millstream.base.sites import Site, quote, where
from millstream.base.units import size_text
from millstream.memory.history import Region, Storage
from millstream.streams.node import Lane, Node
from millstream.streams.precedence import follows, is_ordered, is_seen, link
from millstream.streams.work import Work

Access: TypeAlias = tuple[Node, Region, bool]
"""A task, a region that it uses, and whether it writes that."""

_MOST_WAITS = 4


class _Clash(NamedTuple):
    other: Node
    their_verb: str
    verb: str
    nbytes: int | None  # That they share, unless that is a buffer of unknown shape.


class RaceChecker:
    """One device's. The loop's own."""

    def __init__(self) -> None:
        # Tasks that can't be raced with: those ordered by their data, and those known not to run.
        self._exempt: weakref.WeakSet[Node] = weakref.WeakSet()

    def is_harmless(self, node: Node) -> bool:
        """Whether nothing submitted from now on can race with it, or with a task that it hides."""
        if is_seen(node.lane, node.id):
            return True
        if node not in self._exempt:
            return node.is_marker  # Only the pool's waits are in the history, and they use nothing.
        return not node.dropped or all(is_seen(each.lane, each.id) for each, _, _ in node.hides)

    def check(
        self, work: Work, lane: Lane, site: Site, earlier: Sequence[Node], after: Sequence[Node]
    ) -> None:
        """Raise unless the work is ordered after all of `earlier`."""
        if work.exempt:
            return
        for node in set(earlier):
            if not (is_ordered(node, lane, after) or self.is_harmless(node)):
                if clashes := self._clashes(work, lane, after):
                    raise RaceError(_report(work, lane, site, clashes))
                return

    def admit(self, node: Node, work: Work, earlier: Sequence[Node], after: Sequence[Node]) -> None:
        """Take in a task that has passed, before memory's history does."""
        if work.exempt:
            self._exempt.add(node)
            after = (*earlier, *after)
        else:
            work.hides = _displaced(work, node.lane)
        if after:
            link(node, after)
        if not node.lane.track.concurrent:
            self.remember(node)

    def remember(self, node: Node) -> None:
        """Keep a stream's task until it is observed, for `throttle` to count back through."""
        lane = node.lane
        unobserved = lane.unobserved
        if unobserved is None:
            unobserved = lane.unobserved = deque()
        seen = lane.core.horizon.observed
        while unobserved and unobserved[0].id <= seen:
            unobserved.popleft()
        unobserved.append(node)

    def hidden_by(self, dropped: Work) -> list[Access]:
        """What a task that will never run has displaced, as far as it still matters."""
        hidden: dict[Access, None] = {}
        for access in dropped.hides:
            node = access[0]
            for each in node.hides if node.dropped and node in self._exempt else (access,):
                if not is_seen(each[0].lane, each[0].id):
                    hidden[each] = None
        return list(hidden)

    def excuse(self, node: Node) -> None:
        """The host has seen that a task was dropped, which tells it nothing of those before."""
        self._exempt.add(node)

    def _clashes(self, work: Work, lane: Lane, after: Sequence[Node]) -> list[_Clash]:
        """Each task that the work races with, the latest first."""
        found: dict[Node, _Clash] = {}
        for verb, regions in (("write", work.writes), ("read", work.reads)):
            for region in regions:
                for other, theirs, wrote in self._accesses(region):
                    conflicts = wrote or verb == "write"
                    if not conflicts or other in found or is_ordered(other, lane, after):
                        continue
                    if (nbytes := _shared_bytes(region, theirs)) != 0:
                        found[other] = _Clash(other, "write" if wrote else "read", verb, nbytes)
        return sorted(found.values(), key=lambda clash: -clash.other.id)

    def _accesses(self, region: Region) -> Iterator[Access]:
        """Those that may share bytes with the region. A dropped task gives those that it hides."""
        accesses = [access for each in region.overlapping for access in _users(each)]
        opened = set()
        for access in accesses:
            node = access[0]
            if node not in self._exempt and not node.is_marker:
                yield access
            elif node.dropped and node not in opened:
                opened.add(node)
                # The regions of one allocation share their list of marks.
                accesses += (each for each in node.hides if each[1].marks is region.marks)


def _users(region: Region) -> Iterator[Access]:
    if region.writer is not None:
        yield region.writer, region, True
    for reader in region.readers.values():
        yield reader, region, False


def _displaced(work: Work, lane: Lane) -> Sequence[Access]:
    """The accesses that the history will forget for this work's. They matter if it never runs."""
    found = []
    for region in work.reads:
        if (reader := region.readers.get(lane)) is not None:
            found.append((reader, region, False))
    for written in work.writes:
        for region in written.overlapping if type(written) is Storage else (written,):
            if region.writer is not None:
                found.append((region.writer, region, True))
            for reader in region.readers.values():
                found.append((reader, region, False))
    return found


def _shared_bytes(one: Region, other: Region) -> int | None:
    if isinstance(one, Storage) and one is other:
        return one.nbytes
    return len(one.bytes() & other.bytes())


def _report(work: Work, lane: Lane, site: Site, clashes: list[_Clash]) -> str:
    needed: list[Node] = []  # Waiting for these orders the work after the rest too.
    for clash in clashes:
        if len(needed) > _MOST_WAITS:
            break
        if not any(follows(later, clash.other) for later in needed):
            needed.append(clash.other)
    other, their_verb, verb, nbytes = clashes[0]
    lines = [
        f"{work.label.name!r} on stream {lane.track.name!r} {verb}s "
        f"{'a buffer' if nbytes is None else size_text(nbytes)} that {other} {their_verb}s, "
        "and nothing orders them.",
        f"  {their_verb:<5}  {quote(other.site)}",
        f"  {verb:<5}  {quote(site)}",
        f"Order them with {_remedy(lane, other)}",
    ]
    lines += (
        f"It races with {each} too: add {_remedy(lane, each)}" for each in needed[1:_MOST_WAITS]
    )
    if len(needed) > _MOST_WAITS:
        lines.append("It races with others besides.")
    return "\n".join(lines)


def _remedy(lane: Lane, other: Node) -> str:
    mine, place = lane.track.name, where(other.site)
    if other.track.concurrent:
        return f"{mine}.wait_event(task), for the task submitted at {place}."
    remedy = f"{mine}.wait_event({other.track.name}.record()) after {place}."
    later = sum(node.id > other.id for node in other.lane.unobserved or ())
    if later:
        tasks = "task" if later == 1 else f"{later} tasks"
        remedy += f" Record it right there, so as not to wait for the {tasks} submitted since."
    return remedy
