"""Letting a running task share its work with the device's free workers.

The work comes in blocks, which each thread takes one at a time. Nobody waits for anybody: a helper
that comes too late finds nothing left, and the thread that ends last carries the task on.
"""

import contextvars
import threading
from collections.abc import Callable
from operator import length_hint
from typing import Protocol, cast, runtime_checkable

from millstream.streams import handover
from millstream.streams.executor import Executor
from millstream.streams.node import Lane, Node
from millstream.streams.work import PENDING, Marker
from millstream.tracing.records import Label

Job = Callable[[int, int], object]

HELP = Label("help", "marker")

# The threads take turns at the GIL between blocks, and more than this would mostly queue for it.
_MOST_SEATS = 8


@runtime_checkable
class Sharing(Protocol):
    """An executor whose workers are threads."""

    width: int  # How many of them can compute at once.

    def spare(self) -> int:
        """How many more could start now, each on a core of its own. Negative if it is crowded."""


def seats(executor: Executor) -> int:
    """The most threads that may ever work on one task."""
    if isinstance(executor, Sharing) and not executor.asynchronous:
        return min(executor.width, _MOST_SEATS)
    return 1


def share(
    node: Node,
    blocks: int,
    job: Job,
    *,
    seats: int,
    then: Callable[[], object] = lambda: None,
) -> object:
    """From the task's `run`: call `job(seat, block)` for each block. No two threads share a seat.

    Returns None if that is all done. Otherwise returns PENDING, for `run` to return: a helper will
    call `then()`, as the rest of `run`, and end the task with its outcome.
    """
    if seats == 1 or blocks == 1:
        for block in range(blocks):
            job(0, block)
        return None
    return None if _Shared(node, blocks, job, seats, then).lead() else PENDING


class _Shared:
    def __init__(
        self, node: Node, blocks: int, job: Job, seats: int, then: Callable[[], object]
    ) -> None:
        self._node = node
        self._executor = cast(Sharing, node.lane.core.executor)
        self._blocks = iter(range(blocks))  # Taking the next is atomic.
        self._job = job
        self._then = then
        self._vacant = list(range(1, min(seats, blocks)))  # The leader pops, and helpers append.
        self._lock = threading.Lock()
        self._working = 1  # The leader counts from the start. At zero, it stays there.
        self._error: BaseException | None = None

    def lead(self) -> bool:
        """On the task's own thread, which stays until no block is left to take."""
        return self._work(0, self._recruit)

    def help(self, seat: int) -> None:
        with self._lock:
            if not self._working:
                return
            self._working += 1
        resolve = self._node.lane.core.resolve
        try:
            # It leaves as soon as another task wants its worker or its core.
            if not self._work(seat, lambda: self._executor.spare() >= 0):
                self._vacant.append(seat)
            elif (result := self._then()) is not PENDING:
                resolve(self._node, result)
        except BaseException as error:
            resolve(self._node, error=error)

    def _work(self, seat: int, stays: Callable[[], bool]) -> bool:
        """Returns whether this thread is the last to stop, and if so raises the first error."""
        try:
            while self._error is None and stays():
                if (block := next(self._blocks, None)) is None:
                    break
                self._job(seat, block)
        except BaseException as error:
            self._error = self._error or error
        with self._lock:
            self._working -= 1
            if self._working:
                return False
        if self._error is not None:
            raise self._error
        return True

    def _recruit(self) -> bool:
        """Not by `submit`, which is the loop's. A helper touches no memory but the task's."""
        node, core = self._node, self._node.lane.core
        while self._vacant and length_hint(self._blocks) > 1 and self._executor.spare() > 0:
            lane = Lane(core, core.host_track, node.lane.priority)
            lane.queue.append(Node(_Help(self, self._vacant.pop()), lane, node.site, core.root))
            handover.claim(lane)
            core.executor.wake(lane)
        return True


class _Help(Marker):
    cheap = native = False

    def __init__(self, shared: _Shared, seat: int) -> None:
        super().__init__(HELP)
        self.context = contextvars.copy_context()
        self._shared = shared
        self._seat = seat

    def run(self, node: Node) -> None:
        self._shared.help(self._seat)
