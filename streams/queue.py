"""Queues: like streams, but several tasks run at once."""

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

from millstream.base.errors import DTypeError
from millstream.base.sites import Site, caller
from millstream.streams.backpressure import Room
from millstream.streams.context import DeviceContext
from millstream.streams.engine.core import Lane, Node, Workers
from millstream.streams.engine.retirement import retire_with
from millstream.streams.engine.work import Kind, marker
from millstream.streams.flow.iterate import Steps
from millstream.streams.observers import see
from millstream.streams.remote.options import Processes, check_platform
from millstream.streams.stream import Stream
from millstream.streams.wait import until
from millstream.tracing.record.records import Track

if TYPE_CHECKING:
    from millstream.streams.remote.pool import Pool
    from millstream.streams.remote.simulated import SimulatedPool


class Queue(Stream):
    """Up to `concurrency` of its ready tasks run at once, in no order. Made by `device.queue()`."""

    def __init__(
        self,
        context: DeviceContext,
        track: Track,
        priority: int,
        concurrency: int,
        executor: Processes | Executor | None,
        max_pending: int | None,
    ) -> None:
        lane = Lane(context.engine, track, priority, serial=False, slots=concurrency)
        lane.max_pending = min(max_pending or 0, sys.maxsize)
        self._open(context, lane, pinned=False)
        self._concurrency = concurrency
        self._marks: Sequence[Node] = ()  # The latest `record`, which stands for all before it.
        self._pool: Pool | SimulatedPool | None = None
        workers = context.engine.executor
        if isinstance(executor, Processes):
            from millstream.streams.remote.jobs import Job

            self._pool = self._open_pool(executor)
            self.remote = functools.partial(Job, self._pool)
        elif executor is not None:
            from millstream.streams.remote.executors import work_for

            self.remote = work_for(executor, is_simulated=not workers.has_threads)
        elif isinstance(workers, Workers):
            retire_with(self, lane, workers.reserve(concurrency))

    def _open_pool(self, options: Processes) -> "Pool | SimulatedPool":
        workers: Any = self._engine.executor
        if not isinstance(workers, Workers):
            from millstream.streams.remote.simulated import SimulatedPool

            return SimulatedPool(workers, self._concurrency, options)
        check_platform()
        from millstream.streams.remote.pool import Pool

        blas_threads = workers.blas_share(self._concurrency)
        pool = Pool(self._engine, self.name, self._concurrency, options, blas_threads)
        workers.adopt(pool)
        retire_with(self, self.lane, pool.retire)
        return pool

    @property
    def concurrency(self) -> int:
        return self._concurrency

    async def ready(self) -> None:
        """Start all its worker processes, and wait for their initializers.

        It raises what one of those raised. A queue that has no processes is always ready.
        """
        self._engine.check_open()
        await self._engine.bridge.checkpoint()
        if self._pool is None:
            return
        if self._pool.options.initializer is not None and not self._engine.executor.has_threads:
            await self.run(int)  # In the simulator, this stands for the time that they take.
        await self._pool.ready()

    def _at_once(self) -> int:
        return self.concurrency

    def _restarts(self) -> int:
        return 0 if self._pool is None else self._pool.restarts

    def _steps(self, source: Any, args: tuple[object, ...] | None) -> Steps:
        if self._pool is None:
            return super()._steps(source, args)
        if isinstance(source, Iterator) and args is None:
            raise DTypeError(
                f"{source!r} can't move to a worker process. Pass the function that makes it, and "
                "then its arguments: iterate(f, x), not iterate(f(x))."
            )
        from millstream.streams.remote.jobs import RemoteSteps

        if args is None:
            return RemoteSteps(self._pool, self, iter, (source,))
        return RemoteSteps(self._pool, self, source, args)

    def _mark(self, site: Site) -> Node:
        marked = self._marks[0].id if self._marks else 0
        # The marker looks through these whenever it wakes, which is seldom if the last is first.
        since = itertools.takewhile(lambda node: node.id > marked, reversed(self.roster.nodes))
        self._marks = (self.enqueue(marker(Kind.RECORD), site, (*since, *self._marks)),)
        return self._marks[0]

    def _wait_for(self, node: Node, site: Site) -> None:
        self.waits = (self.enqueue(marker(Kind.WAIT), site, (node,)),)

    def _blockers(self, room: Room) -> Sequence[Node]:
        return [node for node in self._excluded(room) if not node.done]

    def _observe(self, room: Room) -> None:
        if self.context.order is not None:
            for node in self._excluded(room):
                see(node.strand, node.id)

    def _excluded(self, room: Room) -> list[Node]:
        if room.tasks > 1 and room.nbytes > self.heaviest:
            return []
        return [node for node in self.roster.nodes if room.excludes(node)]

    async def _drained(self) -> None:
        await until(self._mark(caller()))
