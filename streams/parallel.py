"""Letting a running task share its work with the device's free workers.

The work comes in blocks, which each thread takes one at a time. Nobody waits for anybody: a helper
that comes too late finds nothing left, and the thread that ends last carries the task on.
"""

import contextvars
import threading
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from millstream.streams import handover
from millstream.streams.executor import Executor
from millstream.streams.node import Lane, Node
from millstream.streams.work import PENDING, Marker
from millstream.tracing.records import Label

HELP = Label("help", "marker")

# The threads take turns at the GIL between blocks, and more than this would mostly queue for it.
_MOST_SEATS = 8


@runtime_checkable
class Sharing(Protocol):
    """An executor whose workers are threads."""

    width: int  # How many of them can compute at once.

    def spare(self) -> int:
        """How many more could start now, each on a core that no other worker is using."""


def seats(executor: Executor) -> int:
    """The most threads that may ever work on one task."""
    if isinstance(executor, Sharing) and not executor.asynchronous:
        return min(executor.width, _MOST_SEATS)
    return 1


def share(
    node: Node,
    blocks: int,
    job: Callable[[int, int], object],
    *,
    seats: int,
    then: Callable[[], object] = lambda: None,
) -> object:
    """From the task's `run`: call `job(seat, block)` for each block. No two threads share a seat.

    Returns None if that is all done. Otherwise returns PENDING, for `run` to return: a helper will
    call `then()`, as the rest of `run`, and end the task with its outcome.
    """
    core = node.lane.core
    wanted = min(seats, blocks) - 1
    helpers = min(wanted, core.executor.spare()) if wanted > 0 else 0  # type: ignore[attr-defined]
    shared = _Shared(blocks, job)
    for seat in range(1, helpers + 1):
        _start(_Help(shared, seat, node, then), node)
    return None if shared.work(0) else PENDING


class _Shared:
    def __init__(self, blocks: int, job: Callable[[int, int], object]) -> None:
        self._blocks = iter(range(blocks))  # Taking the next is atomic.
        self._job: Callable[[int, int], object] | None = job
        self._lock = threading.Lock()
        self._working = 1  # The owner counts from the start. At zero, it stays there.
        self._error: BaseException | None = None

    def join(self) -> bool:
        with self._lock:
            self._working += self._working > 0
            return self._working > 0

    def work(self, seat: int) -> bool:
        """Take blocks while there are any. Returns whether this thread is the last to stop."""
        assert self._job is not None
        try:
            for block in self._blocks:
                if self._error is not None:
                    break
                self._job(seat, block)
        except BaseException as error:
            self._error = self._error or error
        with self._lock:
            self._working -= 1
            if self._working:
                return False
        self._job = None
        if self._error is not None:
            raise self._error
        return True


class _Help(Marker):
    cheap = native = False

    def __init__(self, shared: _Shared, seat: int, owner: Node, then: Callable[[], object]) -> None:
        super().__init__(HELP)
        self.context = contextvars.copy_context()
        self._shared = shared
        self._seat = seat
        self._owner = owner
        self._then = then

    def run(self, node: Node) -> None:
        resolve = node.lane.core.resolve
        try:
            if self._shared.join() and self._shared.work(self._seat):
                result = self._then()
                if result is not PENDING:
                    resolve(self._owner, result)
        except BaseException as error:
            resolve(self._owner, error=error)


def _start(work: _Help, owner: Node) -> None:
    """Not by `submit`, which is the loop's. It touches no memory but its owner's."""
    core = owner.lane.core
    lane = Lane(core, core.host_track, owner.lane.priority)
    lane.queue.append(Node(work, lane, owner.site, core.root))
    handover.claim(lane)
    core.executor.wake(lane)
