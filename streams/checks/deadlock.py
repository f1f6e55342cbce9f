"""Who waits for whom, and whether that goes round in a circle.

A search sees one task at a time, while others run. That is sound, since an edge between two
unfinished tasks stays until the one waited for ends, which in a true cycle none of them does.

An await inside a task is checked as it begins, by a search whose length is bounded. If that can't
settle the matter, the await looks again now and then, at the lanes' first tasks only: once all that
can run has run, a true cycle passes through no others.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from millstream.base.errors import DeadlockError
from millstream.base.sites import quote
from millstream.streams.engine.core import Gate, Node
from millstream.streams.engine.work import Kind
from millstream.streams.loop.bridge import Flag, Tie

Edge: TypeAlias = tuple[Node, str]
"""A task that is waited for, and how, as in "comes after"."""

_MOST_VISITS = 48
# The seconds between looks at an await that may be in a cycle.
_FIRST_REVIEW, _LONGEST_REVIEW = 0.05, 1.0

_awaits: dict[Node, dict["Await", None]] = {}  # By the task whose code is waiting.
_under_review: dict["Await", None] = {}


class Await:
    """Code of the task `waiter` awaits `target`. That holds `waiter` up for as long as `tie()`.

    Making it raises DeadlockError if the wait could never end.
    """

    _reviews = 0  # How often those under review have been looked at again, all together.

    def __init__(self, waiter: Node, target: Node, tie: Tie) -> None:
        self.waiter = waiter
        self.target = target
        self.tie = tie
        self._cycle: Sequence[Edge] | None = None
        self._reviewed = Await._reviews
        search = _Search(_MOST_VISITS)
        path = search.path(target, lambda node: node is waiter)
        if path is not None and tie():
            raise self._error([(target, "awaits"), *path])
        if tie() and _would_jam(waiter, target):
            raise self._jam()
        self.needs_review = path is not None or search.cut_short
        """Whether to call `review` now and then."""

    def begin(self) -> None:
        _awaits.setdefault(self.waiter, {})[self] = None
        if self.needs_review:
            _under_review[self] = None

    async def wait(self, flag: Flag) -> None:
        """Wait for the flag that the target's end sets, unless that turns out to be a deadlock."""
        try:
            self.begin()
            pause = _FIRST_REVIEW
            while self.needs_review:
                await self.waiter.engine.bridge.wait_at_most(flag, pause)
                if flag.is_set():
                    return
                self.review()
                pause = min(2 * pause, _LONGEST_REVIEW)
            await flag.wait()
        finally:
            self.end()

    def review(self) -> None:
        """Raise if it has turned out to be a deadlock."""
        if self._reviewed == Await._reviews:  # Otherwise another has just done this for all.
            Await._reviews += 1
            _review_all()
        self._reviewed = Await._reviews
        if self._cycle is not None:
            raise self._error(self._cycle)

    def end(self) -> None:
        _under_review.pop(self, None)
        others = _awaits.get(self.waiter, {})
        others.pop(self, None)
        if not others:
            _awaits.pop(self.waiter, None)

    def _error(self, cycle: Sequence[Edge]) -> DeadlockError:
        return DeadlockError(
            f"{self.waiter} awaits something that can't end before it does.\n"
            f"{describe_cycle(cycle)}\n"
            "Submit the inner work to another stream, or await it outside the task."
        )

    def _jam(self) -> DeadlockError:
        assert self.waiter.lane.slots is not None
        return DeadlockError(
            f"{self.waiter} awaits a task that needs a place in the same queue, and so do all "
            f"{self.waiter.lane.slots.capacity} tasks that have one.\n"
            f"  {name(self.waiter)}\n    awaits {name(self.target)}\n"
            "Submit the inner work to another queue or stream."
        )


def _review_all() -> None:
    while cycle := find_cycle(each.target for each in _under_review.copy()):
        nodes = [node for node, _ in cycle]
        steps = zip(nodes, [*nodes[1:], nodes[0]], strict=True)
        caught = [
            (position, each)
            for position, (waiter, target) in enumerate(steps, 1)
            for each in _awaits.get(waiter, {}).copy()
            if each.target is target and each in _under_review
        ]
        if not caught:
            return
        position, victim = caught[0]
        victim._cycle = [*cycle[position:], *cycle[:position]]
        victim.end()


def _would_jam(waiter: Node, target: Node) -> bool:
    """Whether each place in a queue would then be held by a task that waits for one to free."""
    slots = waiter.lane.slots
    if slots is None or not (slots.holds(waiter) and slots.is_full()):
        return False

    def needs_a_place(node: Node) -> bool:
        return slots in node.gates and not (slots.holds(node) or node.dropped)

    def is_stuck(start: Node) -> bool:
        return _Search(_MOST_VISITS).path(start, needs_a_place) is not None

    return is_stuck(target) and all(
        is_stuck(each) for each in slots.holders() if each is not waiter
    )


def any_awaits() -> bool:
    """Whether the code of any task is awaiting another."""
    return bool(_awaits)


def find_path(start: Node, is_goal: Callable[[Node], bool]) -> list[Edge] | None:
    """The waits that lead from `start` to a goal, or None. Empty if `start` is one."""
    return _Search(None).path(start, is_goal)


class _Search:
    """With a limit on its visits, it also passes over queued tasks that wait for nothing else."""

    def __init__(self, visits: int | None) -> None:
        self.cut_short = False  # Whether it has left out something that might lead to a goal.
        self._visits = visits
        self._scanned: dict[object, int] = {}  # The id below which each lane has been seen.

    def path(self, start: Node, is_goal: Callable[[Node], bool]) -> list[Edge] | None:
        came_by: dict[Node, tuple[Node, str] | None] = {start: None}
        frontier = [start]
        for node in frontier:
            if node.done:
                continue
            if is_goal(node):
                path: list[Edge] = []
                while (link := came_by[node]) is not None:
                    path.append((node, link[1]))
                    node = link[0]
                return path[::-1]
            if self._visits is not None and len(frontier) > self._visits:
                self.cut_short = True
                continue
            if not all(each.tie() for each in _awaits.get(node, {}).copy()):
                self.cut_short = True
            for other, how in (*self._ahead_of(node), *_blockers(node)):
                if other not in came_by:
                    came_by[other] = node, how
                    frontier.append(other)
        return None

    def _ahead_of(self, node: Node) -> list[Edge]:
        lane = node.lane
        if not lane.serial or node.id <= self._scanned.get(lane, 0):
            return []
        self._scanned[lane] = node.id
        if self._visits is None:
            tasks = lane.unfinished()
        else:
            first = lane.first()
            tasks = [*([first] if first else ()), *lane.dependent_tasks(self._visits + 1)]
        return [(each, "comes after") for each in tasks if each.id < node.id]


def _blockers(node: Node) -> Iterator[Edge]:
    """What must end before this task can, apart from the tasks before it on its lane."""
    if node.done:
        return
    for dep in node.waits_for():
        yield dep, "waits for memory from" if node.kind is Kind.POOL else "waits for"
    for each in _awaits.get(node, {}).copy():
        if each.tie():
            yield each.target, "awaits"
    work = node.work
    for peer in work.awaits() if work is not None else ():
        yield peer, "waits for its peer"
    gate = node.blocked_by()
    if isinstance(gate, Gate) and gate.capacity == 1:
        for holder in gate.holders():
            yield holder, "waits its turn after"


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
    first = node.lane.first()
    if first is not None and first.id < node.id:
        yield first, "comes after"
    yield from _blockers(node)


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
