"""The threaded back end: a few workers, which start on demand, drive any number of streams."""

import functools
import os
import threading
from collections.abc import Callable, Sequence

import attrs

from millstream.base import threads
from millstream.base.errors import DeviceError
from millstream.base.log import logger
from millstream.base.native import Lock
from millstream.scheduler.backends import blas
from millstream.streams import locals as worker_locals
from millstream.streams.engine.core import Node, Worker, Workers
from millstream.streams.engine.crew import Crew

_PATIENCE = 1.0  # Seconds.
_MOST_RESERVED = 1 << 20  # For one queue, so that the limit can't overflow.


def default_workers() -> int:
    """As for `ThreadPoolExecutor`."""
    return min(32, (getattr(os, "process_cpu_count", os.cpu_count)() or 1) + 4)


@attrs.frozen
class WorkerStatistics:
    """Threads and processes. A simulated device has none."""

    limit: int = 0
    started: int = 0
    busy: int = 0
    wanted: int = 0  # Streams, and tasks of queues, that could run but have no worker.


class Threads(Workers):
    """The threads that run the native core's workers."""

    def __init__(
        self,
        workers: int | None,
        *,
        blas_threads: int | str | None = None,
        asynchronous: bool = False,
        parent: "Threads | None" = None,
    ) -> None:
        """With no number of `workers`, it has the default and as many more as its queues need."""
        limit = workers or default_workers()
        width = min(limit, blas.usable_cores())
        super().__init__(limit, width=width, asynchronous=asynchronous, parent=parent)
        self._may_grow = workers is None
        self._blas_threads = blas_threads
        self._threads: list[threading.Thread] = []
        self._warned = False
        self._apart: dict[Threads, None] = {}
        self._crews: list[Crew] = []
        self._lock = Lock()  # For `limit`.

    def reserve(self, count: int) -> Callable[[], None]:
        unreturned = [min(count, _MOST_RESERVED)] if self._may_grow else []

        def change(sign: int) -> None:
            self.limit += sign * sum(unreturned)
            if sign < 0:
                unreturned.clear()

        self._lock.call(change, 1)
        return functools.partial(self._lock.call, change, -1)

    def adopt(self, crew: Crew) -> None:
        self._crews = [*(each for each in self._crews if not each.has_ended()), crew]

    def blas_share(self, processes: int) -> int | None:
        if isinstance(self._blas_threads, str):
            return max(1, blas.usable_cores() // processes)
        return self._blas_threads

    def set_apart(self, count: int) -> Workers:
        for ended in [each for each in self._apart if each.has_ended()]:
            del self._apart[ended]
        child = Threads(count, asynchronous=self.asynchronous, parent=self)
        child.start(self.engine)
        self._apart[child] = None
        return child

    def is_exhausted(self, waiting: int) -> bool:
        return waiting >= self.limit

    def spare(self) -> int:
        return self.width - self.busy - self.waiting

    def gauges(self) -> tuple[int, int, int, int]:
        started = 0 if self.closed else self.started
        demand = self.busy + self.waiting
        return self.limit, started, min(demand, started), max(0, demand - started)

    def statistics(self) -> WorkerStatistics:
        apart = [each for each in self._apart.copy() if not each.closed]
        crews = [each for each in self._crews if not each.has_ended()]
        gauges = [each.gauges() for each in (self, *apart)] + [each.gauges() for each in crews]
        return WorkerStatistics(*map(sum, zip(*gauges, strict=True)))

    def close(self, wait: bool) -> None:
        if wait:
            self.stop()
            return
        self.dismiss_processes(_PATIENCE)
        self._retire_all()
        for child in self._apart.copy():
            child.join(0 if child.busy else _PATIENCE)  # An idle one may have state to tear down.

    def is_slow_to_stop(self) -> bool:
        """Whether that would wait for code of the program's."""
        has_processes = any(each.gauges()[1] for each in self._crews)
        return has_processes or worker_locals.exist(self.engine)

    def dismiss_processes(self, seconds: float) -> None:
        """Those that have not exited by then are killed."""
        for crew in self._crews:
            crew.retire(seconds)

    def join_processes(self) -> None:
        for crew in self._crews:
            crew.join()

    def stop(self) -> None:
        """With no task left: end all its threads and processes, and wait for that."""
        for crew in self._crews:
            crew.retire()
        self._retire_all()
        for each in (*self._apart.copy(), self):
            each.join(None)
        self.join_processes()

    def _retire_all(self) -> None:
        for each in (self, *self._apart.copy()):
            each.retire()

    def has_ended(self) -> bool:
        return self.closed and not any(thread.is_alive() for thread in self._threads)

    def join(self, seconds: float | None) -> None:
        for thread in self._threads.copy():
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(seconds)

    def attach_thread(self) -> None:
        """A worker's thread has started."""
        if isinstance(self.parent, Threads):
            self.parent.attach_thread()

    def start_thread(self, worker: Worker) -> None:
        name = f"millstream-{'worker' if self.parent is None else 'own'}-{self.started - 1}"
        # A daemon, so that a device left open can't keep the interpreter from exiting.
        thread = threading.Thread(target=self._live, args=(worker,), name=name, daemon=True)
        self._threads.append(thread)  # First, since Ctrl-C may come while it starts.
        try:
            threads.start(thread)
        except RuntimeError:
            self._threads.remove(thread)
            raise

    def lack_thread(self, unserved: Sequence[Node], cause: RuntimeError) -> None:
        if not (unserved or self._warned):
            self._warned = True
            logger.warning("The system allows no more threads just now, so workers are short.")
        for node in unserved:
            error = DeviceError(
                f"No worker thread could be started ({cause}). Raise the system's limit on threads "
                "or on memory, and submit the task again."
            )
            self.engine.bridge.post(self.engine.reject, node, error)

    def _live(self, worker: Worker) -> None:
        self.attach_thread()
        share = blas.Share(automatic=self._blas_threads == "auto")
        try:
            self.serve(worker, share)
        finally:
            share.rest()
            worker_locals.tear_down(self.engine)
