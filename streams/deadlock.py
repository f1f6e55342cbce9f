"""Who waits for whom, and whether that goes round in a circle.

The walk reads the core's state without its lock. That is sound, since an edge between two
unfinished tasks stays until the one waited for ends, which in a true cycle none of them does.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from millstream.base.errors import DeadlockError
from millstream.base.sites import quote
from millstream.streams.node import Gate, Lane, Node
from millstream.streams.work import POOL

Edge: TypeAlias = tuple[Node, str]
"""A task that is waited for, and how, as in "comes after"."""

# What each running async function, or the tasks that it started, now awaits.
_awaited: dict[Node, list[Node]] = {}


def begin_wait(waiter: Node, target: Node) -> None:
    """Note that the code of task `waiter` awaits `target`. Raises if that could never end."""
    if not waiter.done and (path := find_path(target, lambda node: node is waiter)) is not None:
        cycle = describe_cycle([(target, "awaits"), *path])
        raise DeadlockError(
            f"{waiter} awaits something that can't end before it does.\n{cycle}\n"
            "Submit the inner work to another stream, or await it outside the task."
        )
    gate = waiter.lane.gate
    if gate is not None and _would_jam(gate, waiter, target):
        raise DeadlockError(
            f"{waiter} awaits a task that needs a place in the same queue, and so do all "
            f"{gate.capacity} tasks that have one.\n  {name(waiter)}\n    awaits {name(target)}\n"
            "Submit the inner work to another queue or stream."
        )
    _awaited.setdefault(waiter, []).append(target)


def _would_jam(gate: Gate, waiter: Node, target: Node) -> bool:
    """Whether each place in a queue would then be held by a task that waits for one to free."""
    holders = set(gate.holders)
    if waiter not in holders or len(holders) < gate.capacity:
        return False

    def needs_a_place(node: Node) -> bool:
        return node.lane.gate is gate and node not in holders and not node.dropped

    starts = (target, *(holders - {waiter}))
    return all(find_path(start, needs_a_place) is not None for start in starts)


def end_wait(waiter: Node, target: Node) -> None:
    targets = _awaited[waiter]
    targets.remove(target)
    if not targets:
        del _awaited[waiter]


def any_awaits() -> bool:
    """Whether the code of any task is awaiting another."""
    return bool(_awaited)


def blockers(node: Node) -> Iterator[Edge]:
    """What must end before this task can, apart from the task before it on its stream."""
    work = node.work
    if work is None:
        return
    for dep in node.deps:
        yield dep, "waits for memory from" if node.label is POOL else "waits for"
    for target in _awaited.get(node, ()):
        yield target, "awaits"
    for peer in work.awaits():
        yield peer, "waits for its peer"
    gate = node.lane.blocker
    if isinstance(gate, Gate) and gate.capacity == 1 and node not in gate.holders:
        for holder in list(gate.holders):
            yield holder, "waits its turn after"


def find_path(start: Node, is_goal: Callable[[Node], bool]) -> list[Edge] | None:
    """The waits that lead from `start` to a goal, or None. Empty if `start` is one."""
    came_by: dict[Node, tuple[Node, str] | None] = {start: None}
    previous: dict[Lane, dict[Node, Node]] = {}
    frontier = [start]
    while frontier:
        node = frontier.pop()
        if node.done:
            continue
        if is_goal(node):
            path: list[Edge] = []
            while (link := came_by[node]) is not None:
                path.append((node, link[1]))
                node = link[0]
            return path[::-1]
        if node.lane not in previous:
            queued = node.lane.unfinished()
            previous[node.lane] = dict(zip(queued[1:], queued, strict=False))
        edges = list(blockers(node))
        if (before := previous[node.lane].get(node)) is not None:
            edges.append((before, "comes after"))
        for other, how in edges:
            if other not in came_by:
                came_by[other] = node, how
                frontier.append(other)
    return None


def find_cycle(starts: Iterable[Node]) -> list[Edge] | None:
    """A cycle that one of these tasks waits on, as edges that end where it begins.

    It steps from a queued task straight to the first on its stream, so its cost doesn't grow with
    the queues. A wait of a task in between is seen once that task has come to the front.
    """
    cleared: set[Node] = set()
    for start in starts:
        path: list[Edge] = [(start, "")]
        depth = {start: 0}
        branches = [_nearest_blockers(start)]
        while branches:
            edge = next(branches[-1], None)
            if edge is None:
                branches.pop()
                cleared.add(path.pop()[0])
            elif (node := edge[0]) not in cleared and not node.done:
                if node in depth:
                    return [*path[depth[node] + 1 :], edge]
                depth[node] = len(path)
                path.append(edge)
                branches.append(_nearest_blockers(node))
    return None


def _nearest_blockers(node: Node) -> Iterator[Edge]:
    first = node
    with contextlib.suppress(IndexError):  # It is on no queue, or a worker has just taken it.
        first = node.lane.queue[0]
    if first.id < node.id:
        yield first, "comes after"
    yield from blockers(node)


def describe_cycle(cycle: Iterable[Edge]) -> str:
    """A cycle, given as edges that end where it begins. Runs on one stream are cut short."""
    edges = list(cycle)
    lines = [f"  {name(edges[-1][0])}"]
    for position, (node, how) in enumerate(edges):
        following = edges[position + 1][1] if position + 1 < len(edges) else None
        if not how == following == "comes after":
            lines.append(f"    {how} {name(node)}")
    return "\n".join(lines)


def name(node: Node) -> str:
    rank = node.track.origin.rank
    return f"{node}{'' if rank is None else f' of rank {rank}'}  {quote(node.site)}"
