"""What happens before what, for explicit ordering. All of it is the loop's own.

A task comes after the earlier ones of its lane, and after whatever those and it wait for. Each lane
keeps its waits until the host has observed them, and a question is answered by walking back along
them. Vector clocks would answer sooner, but each wait would copy one with an entry for every
unobserved stream, which is quadratic when streams are many and short-lived.
"""

import bisect
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from millstream.streams.node import Lane, Node

Wait: TypeAlias = tuple[int, Lane, int]
"""From the task with the first id on, a lane comes after this other lane up to the second id."""

# How a search came to a place: by which lane's waits, from which task, and the trail before that.
_Trail: TypeAlias = "tuple[Lane, int, _Trail] | None"

_CROWD = 64
_NEXT = 1 << 62  # Stands for the id of a lane's next task.
_by_waiter = operator.itemgetter(0)


class Horizon:
    """What the host has observed of a device as a whole."""

    __slots__ = ("_crowd", "_waiting", "crossing", "observed")

    def __init__(self) -> None:
        self.observed = 0  # Every task with a lower id.
        # Lanes with unobserved waits. Only those that lead to another device must be kept alive.
        self._waiting: list[weakref.ref[Lane]] = []
        self.crossing: set[Lane] = set()
        self._crowd = _CROWD

    def add(self, lane: Lane) -> None:
        self._waiting.append(weakref.ref(lane))
        if len(self._waiting) > self._crowd:
            self._sweep()

    def advance(self, before: int) -> None:
        """The host has observed that all tasks with lower ids are over."""
        self.observed = max(self.observed, before)
        if self._waiting:
            for lane in self._sweep():
                see(lane, before)

    def _sweep(self) -> Iterable[Lane]:
        lanes = {lane: ref for ref in self._waiting if (lane := ref()) is not None and lane.waits}
        self._waiting = list(lanes.values())
        self._crowd = max(_CROWD, 4 * len(lanes))
        return lanes


def is_seen(lane: Lane, task_id: int) -> bool:
    """Whether the host has observed the end of this task."""
    return task_id <= lane.observed or task_id <= lane.core.horizon.observed


def link(node: Node, after: Iterable[Node]) -> None:
    """Note that a task waits for others. Waits that lead to no checked device aren't kept."""
    lane = node.lane
    for other in after:
        theirs, reach = other.lane, other.id
        core = theirs.core
        if core.races is None and theirs.waits is None:
            continue
        if theirs is lane or reach <= theirs.observed or reach <= core.horizon.observed:
            continue
        wait = node.id, theirs, reach
        if lane.waits is None:
            lane.waits, lane.short_cuts = [wait], {theirs: wait}
            lane.core.horizon.add(lane)
        else:
            lane.waits.append(wait)
            known = lane.short_cuts.get(theirs)
            if known is None or known[2] < reach:
                lane.short_cuts[theirs] = wait
        if core is not lane.core:
            lane.core.horizon.crossing.add(lane)


def see(lane: Lane, task_id: int) -> None:
    """The host has observed that the lane's tasks up to this id are over."""
    places = [(0, lane, task_id)]
    for _, lane, task_id in places:
        if task_id <= lane.observed:
            continue
        lane.observed = task_id
        unobserved, waits = lane.unobserved, lane.waits
        while unobserved and unobserved[0].id <= task_id:
            unobserved.popleft()
        if waits is None:
            continue
        if waits[-1][0] <= task_id:
            places += waits
            lane.waits = None
            lane.short_cuts.clear()
            lane.core.horizon.crossing.discard(lane)
        elif count := bisect.bisect_right(waits, task_id, key=_by_waiter):
            places += waits[:count]
            del waits[:count]
            if len(lane.short_cuts) > 2 * len(waits) + _CROWD:
                lane.short_cuts = {wait[1]: wait for wait in waits}


def is_ordered(task: Node, lane: Lane, after: Sequence[Node] = ()) -> bool:
    """Whether `task` is over before the next on `lane` starts, if that waits for `after` too."""
    if lane.waits is not None:
        wait = lane.short_cuts.get(task.lane)
        if wait is not None and wait[2] >= task.id:
            return True
        # The next commonest case: it has forked from a stream that had waited for the task.
        _, parent, reach = lane.waits[-1]
        wait = parent.short_cuts.get(task.lane) if parent.waits else None
        if wait is not None and wait[2] >= task.id and wait[0] <= reach:
            return True
    if is_seen(task.lane, task.id):
        return True
    return _leads_to(task, lane, _NEXT) or any(follows(node, task) for node in after)


def follows(later: Node, task: Node) -> bool:
    return _leads_to(task, later.lane, later.id)


def _leads_to(task: Node, lane: Lane, reach: int) -> bool:
    goal, goal_id = task.lane, task.id
    places: list[tuple[Lane, int, _Trail]] = [(lane, reach, None)]
    searched: dict[Lane, int] = {}
    while places:
        lane, reach, trail = places.pop()
        if lane is goal and reach >= goal_id:
            return True
        # Only what was submitted after the task can wait for it.
        waits, low = lane.waits, searched.get(lane, goal_id)
        if waits is None or reach <= low:
            continue
        wait = lane.short_cuts.get(goal)
        if wait is not None and wait[2] >= goal_id and wait[0] <= reach:
            while trail is not None:  # So that no later search need go this far.
                lane, waiter, trail = trail
                known = lane.short_cuts.get(goal)
                if known is None or known[2] < wait[2]:
                    lane.short_cuts[goal] = waiter, goal, wait[2]
            return True
        searched[lane] = reach
        start = bisect.bisect_right(waits, low, key=_by_waiter)
        stop = bisect.bisect_right(waits, reach, start, key=_by_waiter)
        for waiter, theirs, their_reach in waits[start:stop]:
            places.append((theirs, their_reach, (lane, waiter, trail)))
    return False
