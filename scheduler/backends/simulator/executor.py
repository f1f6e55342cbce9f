"""Drives the engine one move at a time, leaving the order and the timing to a `World`.

A kernel's values are computed when it is issued, so that its errors are its own and not faults of
the device. Nothing that keeps to the rules can read them before it has completed.
"""

import functools
from collections.abc import Callable

import trio

from millstream.kernels.collectives.core import Part
from millstream.memory.core import Storage
from millstream.scheduler.backends.simulator.workers import Workers
from millstream.scheduler.backends.simulator.world import Move, World
from millstream.scheduler.transports.exchange import Exchange
from millstream.streams.checks import deadlock
from millstream.streams.engine.core import Executor, Node
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.helpers import Helper
from millstream.streams.engine.work import DROPPED, ISSUED, PENDING, QUEUED, Kind, Placement

_WIDTH = 3  # A task and two helpers, so that helpers can also overtake each other.


class Simulator(Executor):
    """Acts as a GPU does. Or, `like_cpu`, runs cheap work on the spot and lends helpers.

    If its world limits the workers, a kernel holds one for as long as it takes, as on a CPU.
    """

    def __init__(self, world: World, *, like_cpu: bool, debug: bool) -> None:
        super().__init__(
            clock=world.now,
            wraps_work=True,
            shares_loop=like_cpu,
            asynchronous=not (like_cpu or debug or world.workers),
            width=_WIDTH if like_cpu else 1,
        )
        # For memory that still had users when it was handed on: what to do at its next first use.
        self.before_use: dict[Storage, Callable[[], None]] = {}
        self.has_values = world.shapes is None
        self._world = world
        self._behind: dict[Node, list[Node]] = {}  # The issued tasks that are ordered after it.
        self._workers = Workers(world, world.workers) if world.workers else None
        self._closed = False

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self._world.opened(engine)

    def spare(self) -> int:
        return self.width - 1

    def close(self, wait: bool) -> None:
        self._closed = True
        self.before_use.clear()

    def wake(self, node: Node) -> None:
        if node.kind is Kind.HELPER and isinstance(node.work, Helper):
            node.work.arrive()  # So that it may end long after the thread that it helps.
        self._world.soon(functools.partial(self._look_at, node))

    def _look_at(self, woken: Node) -> None:
        """Offer the strand's next move, after passing any markers, whose order nobody can tell."""
        engine = self.engine
        while (node := _waiting_beside(woken)) is not None:
            # Which task gets through a gate first is a choice, so that is left to its move.
            if node.may_wait and not node.gates and not engine.is_ready(node):
                return
            if not node.is_marker or node.kind is Kind.HELPER:
                self._world.offer(Move("issue" if node.issuable else "start", node, self._start), 0)
                return
            if not (engine.begin(node) and self._execute(node)):
                return

    def _start(self, node: Node) -> None:
        workers = self._workers
        if self._closed or _waiting_beside(node) is not node:
            if workers is not None:
                workers.call_next()
            return
        if workers is not None and not workers.take(Move("start", node, self._start)):
            return
        if not self.engine.begin(node):
            if workers is not None:
                workers.release(node)
            return
        self._prepare_memory(node)
        node.started = self.engine.now()
        if self._takes_time_first(node):
            self._world.offer(Move("run", node, self._run), self._world.duration(node))
        else:
            self._run(node)

    def _prepare_memory(self, node: Node) -> None:
        if self.before_use:
            for region in (*node.reads, *node.writes):
                if (prepare := self.before_use.pop(region.allocation(), None)) is not None:
                    prepare()

    def _takes_time_first(self, node: Node) -> bool:
        """Whether it is a worker's, or an async function that has a cost to pay."""
        # A collective's time runs once its peers have come too.
        if node.issuable or node.kind in (Kind.COLLECTIVE, Kind.HELPER):
            return False
        has_cost = node.kind is Kind.FUNCTION and self._world.cost is not None
        if node.placement is Placement.LOOP and not has_cost:
            return False
        return not (node.dropped or self.engine.inherited(node))

    def _run(self, node: Node) -> None:
        if self._workers is not None:
            self._workers.release(node)
        if self._execute(node):
            self._look_at(node)

    def _execute(self, node: Node) -> bool:
        """Returns whether the task's lane has more to do."""
        following = self.engine.execute(node, node.issuable)
        if node.state is ISSUED and node.neighbours()[0] is None:
            self._fly(node)
        return following is not None

    def run(self, node: Node) -> object:
        self._prepare_memory(node)  # It may be running inside its submit, with no move of its own.
        if self.engine.debug:
            return node.call()
        if node.placement <= Placement.DEVICE or node.is_marker:
            return self._call(node)
        # What a function does shows before its task is done, so the end is a move of its own.
        try:
            if (result := self._call(node)) is not PENDING:
                self._offer_end(node, result, None)
        except BaseException as error:
            self._offer_end(node, None, error)
        return PENDING

    def _offer_end(self, node: Node, result: object, error: BaseException | None) -> None:
        self.end_later(node, functools.partial(self.engine.resolve, node, result, error))

    def end_later(self, node: Node, end: Callable[[], None]) -> None:
        self._world.offer(Move("end", node, lambda _: end()), 0)

    def kills_worker(self, node: Node, when: str, error: Exception) -> bool:
        if struck := self._world.strikes("die", f"kill the process {when} {deadlock.name(node)}"):
            self._world.dealt(error)
        return struck

    @trio.lowlevel.disable_ki_protection
    def _call(self, node: Node) -> object:
        if node.placement is Placement.LOOP or (node.is_marker and node.kind is not Kind.HELPER):
            return self._fail_or_call(node)
        if self._world.shapes and node.placement <= Placement.DEVICE and node.kind is Kind.KERNEL:
            return None
        started = node.started  # A call in a process notes its own start, after its cost is paid.
        try:
            return self.engine.call_as_worker(self._fail_or_call, node)
        finally:
            node.started = started

    def _fail_or_call(self, node: Node) -> object:
        if (error := self._world.fault(node)) is not None:
            if (work := node.work) is not None:
                work.forgo(node, Failure(error))
            raise error
        return node.call()

    def carry(self, exchange: Exchange) -> None:
        """All ranks have joined a collective. It ends on each when the slowest would be through."""
        world, parts = self._world, exchange.parts
        delay = max(
            world.duration(part.node, len(parts), exchange.payload(seat))
            for seat, part in enumerate(parts)
        )
        if not world.shapes:
            exchange.move()
        for part in parts:
            world.offer(Move("end", part.node, functools.partial(_finish, exchange, part)), delay)

    def _fly(self, node: Node | None) -> None:
        """Set a strand's oldest issued task going, once those that it is ordered after are over."""
        while node is not None and node.state is ISSUED:
            if deps := node.waits_for():
                self._behind.setdefault(deps[0], []).append(node)
                return
            node.started = self.engine.now()
            if not node.is_marker:
                delay = 0 if node.failure else self._world.duration(node)
                self._world.offer(Move("complete", node, self._land), delay)
                return
            node = self._complete(node)

    def _land(self, node: Node) -> None:
        self._fly(self._complete(node))

    def _complete(self, node: Node) -> Node | None:
        """Returns the next task of its strand."""
        following = node.neighbours()[1]
        self.engine.complete(node)
        for other in self._behind.pop(node, ()):
            self._world.soon(functools.partial(self._fly, other))
        return following


def _waiting_beside(node: Node) -> Node | None:
    """The task of this one's strand whose turn it is, unless that has begun."""
    first = node.lane.first() if node.lane.serial else node
    return first if first and first.state in (QUEUED, DROPPED) and not first.runner else None


def _finish(exchange: Exchange, part: Part, node: Node) -> None:
    exchange.finish_part(part)
