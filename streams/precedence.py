"""What happens before what, for explicit ordering. All of it is the loop's own.

A task comes after the earlier ones of its lane, and after whatever those and it wait for. Each lane
keeps its waits until the host has observed them, and a question is answered by walking back along
them. Vector clocks would answer sooner, but each wait would copy one with an entry for every
unobserved stream, which is quadratic when streams are many and short-lived.
"""

import bisect
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from millstream.streams.node import Lane, Node

if TYPE_CHECKING:
    from millstream.streams.core import Core

_CROWD = 16
_by_waiter = operator.attrgetter("waiter")


class Wait(NamedTuple):
    """From the task with id `waiter` on, a lane comes after `lane` up to the id `reach`."""

    waiter: int
    lane: Lane
    reach: int


class Waits:
    """A lane's waits that the host has not observed."""

    __slots__ = ("_crowd", "direct", "furthest")

    def __init__(self) -> None:
        self.direct: list[Wait] = []  # In submit order.
        self.furthest: dict[Lane, Wait] = {}  # Short cuts: indirect waits too, once they are found.
        self._crowd = _CROWD

    def note(self, wait: Wait) -> None:
        known = self.furthest.get(wait.lane)
        if known is None or known.reach < wait.reach:
            self.furthest[wait.lane] = wait
            if len(self.furthest) > self._crowd:
                kept = (each for each in self.furthest.values() if not is_seen(*each[1:]))
                self.furthest = {each.lane: each for each in kept}
                self._crowd = max(_CROWD, 2 * len(self.furthest))

    def between(self, low: int, high: int) -> list[Wait]:
        """Those of the tasks with ids above `low`, up to `high`."""
        start = bisect.bisect_right(self.direct, low, key=_by_waiter)
        return self.direct[start : bisect.bisect_right(self.direct, high, start, key=_by_waiter)]


def is_seen(lane: Lane, task_id: int) -> bool:
    """Whether the host has observed the end of this task."""
    return task_id <= lane.observed or task_id <= lane.core.observed


def link(node: Node, after: Iterable[Node]) -> None:
    """Note that a task waits for others. Waits that lead to no checked device aren't kept."""
    lane = node.lane
    for other in after:
        theirs = other.lane
        matters = theirs.waits is not None or theirs.core.races is not None
        if matters and theirs is not lane and not is_seen(theirs, other.id):
            if lane.waits is None:
                lane.waits = Waits()
                lane.core.waiting_lanes.add(lane)
            if theirs.core is not lane.core:
                lane.core.crossing_lanes.add(lane)
            lane.waits.direct.append(wait := Wait(node.id, theirs, other.id))
            lane.waits.note(wait)


def see(lane: Lane, task_id: int) -> None:
    """The host has observed that the lane's tasks up to this id are over."""
    places = [(lane, task_id)]
    while places:
        lane, task_id = places.pop()
        if task_id <= lane.observed:
            continue
        lane.observed = task_id
        while lane.unobserved and lane.unobserved[0].id <= task_id:
            lane.unobserved.popleft()
        if (waits := lane.waits) is not None:
            passed = waits.between(0, task_id)
            places += (wait[1:] for wait in passed)
            del waits.direct[: len(passed)]
            if not waits.direct:
                lane.waits = None
                lane.core.waiting_lanes.discard(lane)
                lane.core.crossing_lanes.discard(lane)


def see_all(core: "Core", before: int) -> None:
    """The host has observed that all of a device's tasks with lower ids are over."""
    core.observed = max(core.observed, before)
    if core.waiting_lanes:
        for lane in list(core.waiting_lanes):
            see(lane, before)


def precedes(task: Node, lane: Lane, after: Sequence[Node] = ()) -> bool:
    """Whether waits order `task` before the next on `lane`, given that it waits for `after` too."""
    if lane.waits is not None:
        wait = lane.waits.furthest.get(task.lane)
        if wait is not None and wait.reach >= task.id:
            return True
    return _leads_to(task, [(lane, 1 << 62), *((node.lane, node.id) for node in after)])


def follows(later: Node, task: Node) -> bool:
    return _leads_to(task, [(later.lane, later.id)])


# How a search came to a place: by whose waits, from which task, and the trail that led there.
_Trail: TypeAlias = "tuple[Waits, int, _Trail] | None"


def _leads_to(task: Node, starts: Iterable[tuple[Lane, int]]) -> bool:
    places: list[tuple[Lane, int, _Trail]] = [(lane, reach, None) for lane, reach in starts]
    searched: dict[Lane, int] = {}
    while places:
        lane, reach, trail = places.pop()
        if reach < task.id:  # Only what was submitted later can wait for it.
            continue
        if lane is task.lane:
            while trail is not None:
                passed, waiter, trail = trail
                passed.note(Wait(waiter, lane, reach))
            return True
        waits, low = lane.waits, searched.get(lane, task.id)
        if waits is None or reach <= low:
            continue
        searched[lane] = reach
        wait = waits.furthest.get(task.lane)
        if wait is not None and wait.reach >= task.id and wait.waiter <= reach:
            onward = [wait]
        else:
            onward = waits.between(low, reach)
        places += ((each.lane, each.reach, (waits, each.waiter, trail)) for each in onward)
    return False
