"""Drives the core one move at a time, leaving the order and the timing to a `World`.

A kernel's values are computed when it is issued, so that its errors are its own and not faults of
the device. Nothing that keeps to the rules can read them before it has completed.
"""

import functools
from collections.abc import Callable

import trio

from millstream.kernels.collectives.transport import Part
from millstream.memory.history import Region, Storage
from millstream.scheduler.simulator.world import Move, World
from millstream.scheduler.transports.exchange import Exchange
from millstream.streams.core import Core
from millstream.streams.failure import Failure, inherited
from millstream.streams.node import Lane, Node
from millstream.streams.work import PENDING, Work

_NO_THREAD = 0


class Simulator:
    inline = False

    def __init__(self, world: World, *, asynchronous: bool) -> None:
        self.asynchronous = asynchronous
        self.now = world.now
        # For memory that still had users when it was handed on: what to do at its next first use.
        self.before_use: dict[Storage, Callable[[], None]] = {}
        self._world = world
        self._behind: dict[Node, list[Lane]] = {}  # The lanes whose next completion waits for it.
        self._closed = False

    def start(self, core: Core) -> None:
        self._core = core
        self._world.opened(core)

    def close(self, *, wait: bool) -> None:
        self._closed = True
        self.before_use.clear()

    def wake(self, lane: Lane) -> None:
        self._world.soon(functools.partial(self._look_at, lane))

    def _look_at(self, lane: Lane) -> None:
        """Offer the lane's next move, after passing any markers, whose order nobody can tell."""
        core = self._core
        while lane.queue:
            node = lane.queue[0]
            work = _work(node)
            # Which task gets through a gate first is a choice, so that is left to its move.
            may_wait = (node.deps or lane.flying) and not (work.gates or lane.gate)
            if may_wait and not core._is_ready(node):
                return
            if not node.is_marker:
                issues = self.asynchronous and work.native
                self._world.offer(Move("issue" if issues else "start", node, self._start), 0)
                return
            if core.begin(lane) is None or not self._execute(node):
                return
        core.pass_on([lane])

    def _start(self, node: Node) -> None:
        if self._closed or self._core.begin(node.lane) is None:
            return
        work = _work(node)
        if self.before_use:
            for region in (*work.reads, *work.writes):
                if (prepare := self.before_use.pop(_storage(region), None)) is not None:
                    prepare()
        if self._takes_time_first(node, work):
            self._world.offer(Move("run", node, self._run), self._world.duration(node))
        else:
            self._run(node)

    def _takes_time_first(self, node: Node, work: Work) -> bool:
        """Whether it is a worker's, or an async function that has a cost to pay."""
        category = node.label.category
        if work.native and self.asynchronous:
            return False
        if category == "collective":  # Its time runs once its peers have come too.
            return False
        if work.light and (work.exempt or category != "function" or self._world.cost is None):
            return False
        return not (node.dropped or inherited(work))

    def _run(self, node: Node) -> None:
        if self._execute(node):
            self._look_at(node.lane)

    def _execute(self, node: Node) -> bool:
        """Returns whether the lane is still ours."""
        woken = self._core.execute(node)
        if woken is None:
            return False
        if node.issued and node.lane.flying and node.lane.flying[0] is node:
            self._fly(node.lane)
        self._core.pass_on(woken)
        return True

    def run(self, node: Node) -> object:
        work = _work(node)
        if work.native or node.is_marker:
            return self._call(node, work)
        # What a function does shows before its task is done, so the end is a move of its own.
        result, error = None, None
        try:
            result = self._call(node, work)
        except BaseException as caught:
            error = caught
        if result is not PENDING:
            end = functools.partial(self._end, result=result, error=error)
            self._world.offer(Move("end", node, end), 0)
        del error  # Its traceback holds this frame.
        return PENDING

    def _end(self, node: Node, result: object, error: BaseException | None) -> None:
        self._core.resolve(node, result, error)

    @trio.lowlevel.disable_ki_protection
    def _call(self, node: Node, work: Work) -> object:
        core = self._core
        if work.light or node.is_marker:
            return self._fail_or_call(node, work)
        if self._world.shapes and work.native and node.label.category == "kernel":
            return None
        # What a worker may not do to the device is refused here too.
        threads = core.home, core.thread
        core.home, core.thread = _NO_THREAD, core.thread and _NO_THREAD
        try:
            return self._fail_or_call(node, work)
        finally:
            core.home, core.thread = threads

    def _fail_or_call(self, node: Node, work: Work) -> object:
        if (error := self._world.fault(node)) is not None:
            work.forgo(node, Failure(error))
            raise error
        return self._core.call(node)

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

    def _fly(self, lane: Lane) -> None:
        """Set the lane's oldest issued task going, once those that it is ordered after are over."""
        while lane.flying:
            node = lane.flying[0]
            for dep in node.deps:
                if not dep.done:
                    self._behind.setdefault(dep, []).append(lane)
                    return
            if node.started is not None:
                node.started = self.now()
            if not node.is_marker:
                delay = 0 if _work(node).failure else self._world.duration(node)
                self._world.offer(Move("complete", node, self._land), delay)
                return
            self._complete(node)

    def _land(self, node: Node) -> None:
        self._complete(node)
        self._fly(node.lane)

    def _complete(self, node: Node) -> None:
        self._core.complete(node)
        for lane in self._behind.pop(node, ()):
            self._world.soon(functools.partial(self._fly, lane))


def _finish(exchange: Exchange, part: Part, node: Node) -> None:
    exchange.finish_part(part)


def _work(node: Node) -> Work:
    assert node.work is not None
    return node.work


def _storage(region: Region) -> Storage:
    if isinstance(region, Storage):
        return region
    assert region.views is not None
    return region.views.storage
