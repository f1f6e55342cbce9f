"""Explicit ordering: would this submit race with an earlier task?

One task happens before another if they share a lane, if the second's clock has reached the first,
or if the host observed the first in between. The check is all that explicit ordering adds: the core
still waits for every conflict, which in a program that passes costs nothing.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from millstream.base.errors import RaceError
from millstream.base.sites import Site, quote, where
from millstream.base.units import size_text
from millstream.memory.history import Region, Storage
from millstream.streams.node import Lane, Node
from millstream.streams.work import Work


def join(clock: Mapping[Lane, int], after: Sequence[Node]) -> Mapping[Lane, int]:
    """The clock of a task that waits for `after`, less what the host has observed anyway."""
    joined = {lane: latest for lane, latest in clock.items() if _is_news(lane, latest)}
    for node in after:
        for lane, latest in (*node.clock.items(), (node.lane, node.id)):
            if latest > joined.get(lane, 0) and _is_news(lane, latest):
                joined[lane] = latest
    return joined


def _is_news(lane: Lane, task_id: int) -> bool:
    races = lane.core.races
    return races is not None and task_id > lane.observed and task_id > races.observed


class RaceChecker:
    """One device's. The loop's own."""

    def __init__(self) -> None:
        self.observed = 0  # Every task of the device with a lower id has been observed.
        # Tasks that can't be raced with, while anything remembers them.
        self._exempt: weakref.WeakSet[Node] = weakref.WeakSet()
        self._foreign: dict[Lane, int] = {}  # How far the device waits for other devices' lanes.

    def is_harmless(self, node: Node) -> bool:
        """Whether nothing submitted from now on can race with it."""
        return node.id <= node.lane.observed or node.id <= self.observed or node in self._exempt

    def check(
        self, work: Work, lane: Lane, site: Site, earlier: Sequence[Node], after: Sequence[Node]
    ) -> Mapping[Lane, int]:
        """Raise unless the work is ordered after all of `earlier`. Returns its clock."""
        if work.exempt:
            return join(lane.clock, [*earlier, *after])
        clock = join(lane.clock, after) if after else lane.clock
        for node in earlier:
            if node.id > clock.get(node.lane, 0) and not self.is_harmless(node):
                racing = (n for n in earlier if n.id > clock.get(n.lane, 0))
                latest = max((n for n in racing if not self.is_harmless(n)), key=lambda n: n.id)
                raise RaceError(_report(work, lane, site, latest))
        return clock

    def admit(self, node: Node, work: Work, after: Sequence[Node]) -> None:
        lane = node.lane
        if work.exempt:
            self._exempt.add(node)
        if after:
            for other, latest in node.clock.items():
                if other.core is not lane.core:
                    self._foreign[other] = max(latest, self._foreign.get(other, 0))
        self.remember(node)

    def remember(self, node: Node) -> None:
        lane = node.lane
        unobserved = lane.unobserved
        if unobserved is None:
            unobserved = lane.unobserved = deque()
        seen = lane.observed if lane.observed > self.observed else self.observed
        while unobserved and unobserved[0].id <= seen:
            unobserved.popleft()
        unobserved.append(node)

    def observe(self, node: Node) -> None:
        if node.dropped:
            self._exempt.add(node)  # It tells nothing of the tasks before it, but it never ran.
        elif node.done:
            self.observe_place(node)

    def observe_place(self, node: Node) -> None:
        """The host has seen that all up to and including this task is over."""
        for lane, latest in (*node.clock.items(), (node.lane, node.id)):
            if latest > lane.observed:
                lane.observed = latest
                while lane.unobserved and lane.unobserved[0].id <= latest:
                    lane.unobserved.popleft()

    def begin_synchronize(self) -> dict[Lane, int]:
        return dict(self._foreign)

    def end_synchronize(self, before: int, foreign: dict[Lane, int]) -> None:
        self.observed = max(self.observed, before)
        for lane, latest in foreign.items():
            lane.observed = max(lane.observed, latest)
        self._foreign = {k: latest for k, latest in self._foreign.items() if _is_news(k, latest)}


def _clashes(work: Work, other: Node) -> Iterator[tuple[str, str, Region, Region]]:
    for verb, regions in (("write", work.writes), ("read", work.reads)):
        for region in regions:
            for theirs in region.overlapping:
                if theirs.writer is other:
                    yield verb, "write", region, theirs
                elif verb == "write" and theirs.readers.get(other.lane) is other:
                    yield verb, "read", region, theirs


def _report(work: Work, lane: Lane, site: Site, other: Node) -> str:
    verb, their_verb, region, theirs = next(_clashes(work, other))
    if isinstance(region, Storage) and region is theirs:
        amount = "a buffer" if region.nbytes is None else size_text(region.nbytes)
    else:
        amount = size_text(len(region.bytes() & theirs.bytes()))
    mine, their_name = lane.track.name, other.track.name
    if lane.track.concurrent or other.track.concurrent:
        mend = f"Keep the task from {where(other.site)}, and order them with"
        mend += f" {mine}.wait_event(task) before {where(site)}."
    else:
        mend = (
            f"Order them with {mine}.wait_event({their_name}.record()) after {where(other.site)}."
        )
    return (
        f"{work.label.name!r} on stream {mine!r} {verb}s {amount} that {other} {their_verb}s, "
        f"and nothing orders them.\n"
        f"  {their_verb:<5}  {quote(other.site)}\n"
        f"  {verb:<5}  {quote(site)}\n{mend}"
    )
