"""What happens before what, for explicit ordering. All of it belongs to the loop's thread.

A task comes after the earlier ones of its lane, and after whatever those and it wait for. Each lane
keeps its waits until the host has observed them, and a question is answered by walking back along
them. Vector clocks would answer sooner, but each wait would copy one with an entry for every
unobserved stream, which is quadratic when streams are many and short-lived.
"""

import bisect
import operator
import weakref
from collections import deque
from collections.abc import Sequence
from typing import TypeAlias

from millstream.streams.engine.node import Lane, Node
from millstream.streams.engine.roles import Observer
from millstream.streams.engine.work import Kind, Work

Wait: TypeAlias = tuple[int, "Order", int]
"""From the task with the first id on, a lane comes after this other lane up to the second id."""

# How a search came to a place: by which lane's waits, from which task, and the trail before that.
_Trail: TypeAlias = "tuple[Order, int, _Trail] | None"

_CROWD = 64
_NEXT = 1 << 62  # Stands for the id of a lane's next task.
_POOL = Kind.POOL
_KEY = object()
_by_waiter = operator.itemgetter(0)


class Order:
    """What one lane comes after, and how much of it the host has seen to be over."""

    __slots__ = (
        *("__weakref__", "device", "observed", "short_cuts", "unobserved", "unobserved_bytes"),
        "waits",
    )

    def __init__(self, device: "HappensBefore") -> None:
        self.device = device
        self.observed = 0  # The id of the last such task.
        self.waits: list[Wait] | None = None  # Those not yet observed, in order. Never empty.
        # With `waits`: the one that reaches furthest into each other lane, directly or not.
        self.short_cuts: dict[Order, Wait] = {}
        self.unobserved: deque[Node] | None = None  # On a checked stream, its tasks.
        self.unobserved_bytes = 0

    def has_seen(self, task_id: int) -> bool:
        return task_id <= self.observed or task_id <= self.device.observed

    def remember(self, node: Node) -> None:
        if self.unobserved is None:
            self.unobserved = deque()
        self.forget(self.device.observed)
        self.unobserved.append(node)
        self.unobserved_bytes += node.nbytes

    def forget(self, task_id: int) -> None:
        unobserved = self.unobserved
        while unobserved:
            node: Node = unobserved[0]
            if node.id > task_id:
                return
            unobserved.popleft()
            self.unobserved_bytes -= node.nbytes


class HappensBefore(Observer):
    """Notes one device's waits. Even if it isn't `checked`, they may order another's tasks."""

    def __init__(self, checked: bool) -> None:
        self.checked = checked
        self.observed = 0  # The host has seen every task with a lower id to be over.
        # Lanes with unobserved waits. Only those that lead to another device must be kept alive.
        self._waiting: list[weakref.ref[Order]] = []
        self.crossing: set[Order] = set()
        self._crowd = _CROWD

    def submitted(
        self, node: Node, work: Work, earlier: Sequence[Node], after: Sequence[Node]
    ) -> None:
        if self.checked or after:
            order = self.order(node.lane)
            if after and node.kind is not _POOL:  # The pool's waits depend on timing.
                self.link(order, node.id, after)

    def synchronized(self, before: int) -> None:
        self.observed = max(self.observed, before)
        if self._waiting:
            for order in self._sweep():
                _see(order, before)

    def order(self, lane: Lane) -> Order:
        order: Order | None = lane.annexed(_KEY)
        if order is None:
            order = lane.annex()[_KEY] = Order(self)
        return order

    def link(self, order: Order, waiter: int, after: Sequence[Node]) -> None:
        """Note that a task waits for others. Waits that lead to no checked device aren't kept."""
        for other in after:
            theirs = order_of(other.lane)
            if theirs is None or theirs is order or theirs.has_seen(other.id):
                continue
            if theirs.waits is None and not theirs.device.checked:
                continue
            wait = waiter, theirs, other.id
            if order.waits is None:
                self._waiting.append(weakref.ref(order))
                order.waits = [wait]
                if len(self._waiting) > self._crowd:
                    self._sweep()
            else:
                order.waits.append(wait)
            known = order.short_cuts.get(theirs)
            if known is None or known[2] < other.id:
                order.short_cuts[theirs] = wait
            if theirs.device is not self:
                self.crossing.add(order)

    def _sweep(self) -> list[Order]:
        live = {}
        for ref in self._waiting:
            order = ref()
            if order is not None and order.waits:
                live[order] = ref
        self._waiting = list(live.values())
        self._crowd = max(_CROWD, 4 * len(live))
        return list(live)


def order_of(lane: Lane) -> Order | None:
    """None unless the lane may matter to a checked device."""
    order: Order | None = lane.annexed(_KEY)
    return order


def is_seen(node: Node) -> bool:
    """Whether the host has observed the end of this task."""
    order = order_of(node.lane)
    return order is not None and order.has_seen(node.id)


def see(lane: Lane, task_id: int) -> None:
    """The host has observed that the lane's tasks up to this id are over."""
    order = order_of(lane)
    if order is not None:
        _see(order, task_id)


def see_backlog_below(lane: Lane, tasks: float, nbytes: float) -> None:
    """The host has observed that the lane has fewer unfinished tasks, and bytes, than these."""
    order = order_of(lane)
    while order is not None and order.unobserved:
        if len(order.unobserved) < tasks and order.unobserved_bytes < nbytes:
            return
        first = order.unobserved[0].id
        order.forget(first)
        _see(order, first)


def _see(order: Order, task_id: int) -> None:
    places = [(0, order, task_id)]
    for _, order, task_id in places:
        if task_id <= order.observed:
            continue
        order.observed = task_id
        order.forget(task_id)
        waits = order.waits
        if waits is None:
            continue
        if waits[-1][0] <= task_id:
            places += waits
            order.waits = None
            order.short_cuts.clear()
            order.device.crossing.discard(order)
        elif count := bisect.bisect_right(waits, task_id, key=_by_waiter):
            places += waits[:count]
            del waits[:count]
            if len(order.short_cuts) > 2 * len(waits) + _CROWD:
                order.short_cuts = {wait[1]: wait for wait in waits}


def is_ordered(task: Node, lane: Lane, after: Sequence[Node]) -> bool:
    """Whether `task` is over before the next on `lane` starts, if that waits for `after` too."""
    goal, order = order_of(task.lane), order_of(lane)
    if goal is None:
        return False
    if order is not None and order.waits is not None:
        wait = order.short_cuts.get(goal)
        if wait is not None and wait[2] >= task.id:
            return True
        # The next commonest case: it has forked from a stream that had waited for the task.
        _, parent, reach = order.waits[-1]
        wait = parent.short_cuts.get(goal)
        if wait is not None and wait[2] >= task.id and wait[0] <= reach:
            return True
    if goal.has_seen(task.id) or (order is not None and _leads_to(goal, task.id, order, _NEXT)):
        return True
    for node in after:  # noqa: SIM110 - a generator would show in a launch.
        if follows(node, task):
            return True
    return False


def follows(later: Node, task: Node) -> bool:
    goal, order = order_of(task.lane), order_of(later.lane)
    return goal is not None and order is not None and _leads_to(goal, task.id, order, later.id)


def _leads_to(goal: Order, goal_id: int, order: Order, reach: int) -> bool:
    places: list[tuple[Order, int, _Trail]] = [(order, reach, None)]
    searched: dict[Order, int] = {}
    while places:
        order, reach, trail = places.pop()
        if order is goal and reach >= goal_id:
            return True
        # Only what was submitted after the task can wait for it.
        waits, low = order.waits, searched.get(order, goal_id)
        if waits is None or reach <= low:
            continue
        wait = order.short_cuts.get(goal)
        if wait is not None and wait[2] >= goal_id and wait[0] <= reach:
            while trail is not None:  # So that no later search need go this far.
                order, waiter, trail = trail
                known = order.short_cuts.get(goal)
                if known is None or known[2] < wait[2]:
                    order.short_cuts[goal] = waiter, goal, wait[2]
            return True
        searched[order] = reach
        start = bisect.bisect_right(waits, low, key=_by_waiter)
        stop = bisect.bisect_right(waits, reach, start, key=_by_waiter)
        for waiter, theirs, their_reach in waits[start:stop]:
            places.append((theirs, their_reach, (order, waiter, trail)))
    return False
