"""Queues: like streams, but several tasks run at once."""

import functools
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Literal

from millstream.base.errors import UsageError
from millstream.base.sites import Site, caller
from millstream.streams.base_queue import BaseQueue
from millstream.streams.checks.happens_before import see
from millstream.streams.context import DeviceContext
from millstream.streams.engine import roles
from millstream.streams.engine.node import Node
from millstream.streams.engine.work import Kind, Work, marker
from millstream.streams.retirement import retire_with
from millstream.streams.stream import Stream
from millstream.streams.throttle import Room
from millstream.streams.waiting import until
from millstream.tracing.records import Track


class Queue(BaseQueue, Stream):
    """Up to `concurrency` of its ready tasks run at once, in no order. Made by `device.queue()`."""

    def __init__(
        self,
        context: DeviceContext,
        track: Track,
        priority: int,
        concurrency: int,
        executor: Executor | Literal["process"] | None,
    ) -> None:
        Stream.__init__(self, context, track, priority, False)
        threads = None
        if executor is not None:
            threads = self._send_functions_to(executor, concurrency)
        self._limit_to(concurrency, threads)
        self._marks: Sequence[Node] = ()  # The latest `record`, which stands for all before it.

    @property
    def concurrency(self) -> int:
        return self._gate.capacity

    def _send_functions_to(self, executor: object, concurrency: int) -> roles.Executor | None:
        """Returns the threads that it needs. In the simulator they stay ordinary functions."""
        is_simulated = not self._engine.executor.has_threads
        if isinstance(executor, Executor):
            from millstream.streams.remote.executors import ExecutorWork

            self._remote = None if is_simulated else functools.partial(ExecutorWork, executor)
            return None
        if not (isinstance(executor, str) and executor == "process"):
            raise UsageError(
                f'executor must be "process" or a concurrent.futures.Executor, not {executor!r}. '
                "For Dask, pass client.get_executor()."
            )
        if is_simulated:
            return None
        if os.name != "posix":
            raise UsageError('executor="process" needs POSIX. Pass a ProcessPoolExecutor instead.')
        from millstream.streams.remote.processes import Processes, ProcessWork

        self._remote = functools.partial(ProcessWork, Processes())
        threads = self._engine.executor.set_apart(concurrency)
        retire_with(self, self._lane.backlog, threads)
        return threads

    def _preflight(self, work: Work, site: Site, after: Sequence[Node], tasks: int) -> None:
        super()._preflight(work, site, (*self._waits, *after), tasks)

    def _at_once(self) -> int:
        return self.concurrency

    def _mark(self, site: Site) -> Node:
        marked = self._marks[0].id if self._marks else 0
        # The marker looks through these whenever it wakes, which is seldom if the last is first.
        since = itertools.takewhile(lambda node: node.id > marked, reversed(self._nodes))
        after = (*since, *self._marks, *self._waits)
        self._marks = (self._submit_alone(marker(Kind.RECORD), site, after, None, False),)
        return self._marks[0]

    def _wait_for(self, node: Node, site: Site) -> None:
        self._waits = (self._context.submit(marker(Kind.WAIT), self._lane, site, (node,), None),)

    def _blockers(self, room: Room) -> Sequence[Node]:
        return [node for node in self._excluded(room) if not node.done]

    def _observe(self, room: Room) -> None:
        if self._context.order is not None:
            for node in self._excluded(room):
                see(node.lane, node.id)

    def _excluded(self, room: Room) -> list[Node]:
        if room.tasks > 1 and room.nbytes > self._heaviest:
            return []
        return [node for node in self._nodes if room.excludes(node)]

    async def _drained(self) -> None:
        await until(self._mark(caller()))
