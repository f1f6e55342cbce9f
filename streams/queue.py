"""Queues: like streams, but several tasks run at once."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Literal

from millstream.base.errors import UsageError
from millstream.base.sites import Site, caller
from millstream.streams.backpressure import Room
from millstream.streams.context import DeviceContext
from millstream.streams.engine import core as engine_core
from millstream.streams.engine.core import Lane, Node
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.work import Kind, Work, marker
from millstream.streams.observers import see
from millstream.streams.stream import Stream
from millstream.streams.wait import until
from millstream.tracing.record.records import Track


class Queue(Stream):
    """Up to `concurrency` of its ready tasks run at once, in no order. Made by `device.queue()`."""

    def __init__(
        self,
        context: DeviceContext,
        track: Track,
        priority: int,
        concurrency: int,
        executor: Executor | Literal["process"] | None,
    ) -> None:
        engine = context.engine
        remote, threads = _remote_for(engine, executor, concurrency)
        lane = Lane(engine, track, priority, serial=False, slots=concurrency, executor=threads)
        self._open(context, lane, pinned=False)
        self.remote = remote
        self._concurrency = concurrency
        self._marks: Sequence[Node] = ()  # The latest `record`, which stands for all before it.

    @property
    def concurrency(self) -> int:
        return self._concurrency

    def _at_once(self) -> int:
        return self.concurrency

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


def _remote_for(
    engine: Engine, executor: object, concurrency: int
) -> tuple[Callable[..., Work] | None, engine_core.Executor | None]:
    """What makes the work for a plain function, unless that runs here, and the threads it needs."""
    is_simulated = not engine.executor.has_threads  # Then they stay ordinary functions.
    if isinstance(executor, Executor) and not is_simulated:
        from millstream.streams.remote.executors import ExecutorWork

        return functools.partial(ExecutorWork, executor), None
    is_process = isinstance(executor, str) and executor == "process"
    if not (executor is None or is_process or isinstance(executor, Executor)):
        raise UsageError(
            f'executor must be "process" or a concurrent.futures.Executor, not {executor!r}. '
            "For Dask, pass client.get_executor()."
        )
    if is_simulated or not is_process:
        return None, None
    if os.name != "posix":
        raise UsageError('executor="process" needs POSIX. Pass a ProcessPoolExecutor instead.')
    from millstream.streams.remote.processes import Processes, ProcessWork

    return functools.partial(ProcessWork, Processes()), engine.executor.set_apart(concurrency)
