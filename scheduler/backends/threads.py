"""The threaded back end: a few workers, which start on demand, drive any number of streams."""

import os
import threading
from collections.abc import Sequence

import attrs

from millstream.base import threads
from millstream.base.errors import DeviceError
from millstream.base.log import logger
from millstream.scheduler.backends import blas
from millstream.streams import locals as worker_locals
from millstream.streams.engine.core import Node, Worker, Workers

_PATIENCE = 1.0  # Seconds.


def default_workers() -> int:
    """As for `ThreadPoolExecutor`."""
    return min(32, (getattr(os, "process_cpu_count", os.cpu_count)() or 1) + 4)


@attrs.frozen
class WorkerStatistics:
    """Threads. A simulated device has none."""

    limit: int = 0
    started: int = 0
    busy: int = 0
    wanted: int = 0  # Streams, and tasks of queues, that could run but have no worker.


class Threads(Workers):
    """The threads that run the native core's workers."""

    def __init__(
        self,
        workers: int,
        *,
        share_blas: bool = False,
        asynchronous: bool = False,
        parent: "Threads | None" = None,
    ) -> None:
        width = min(workers, blas.usable_cores())
        super().__init__(workers, width=width, asynchronous=asynchronous, parent=parent)
        self._share_blas = share_blas
        self._threads: list[threading.Thread] = []
        self._warned = False
        self._apart: dict[Threads, None] = {}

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

    def statistics(self) -> WorkerStatistics:
        started = 0 if self.closed else self.started
        demand = self.busy + self.waiting
        return WorkerStatistics(self.limit, started, min(demand, started), max(0, demand - started))

    def close(self, wait: bool) -> None:
        self.retire()
        for child in self._apart.copy():
            child.retire()
        for child in self._apart.copy():
            # An idle one's thread may have a process to end, which must not outlive the device.
            child.join(None if wait else 0 if child.busy else _PATIENCE)
        if wait:
            self.join(None)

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
        share = blas.Share(automatic=self._share_blas)
        try:
            self.serve(worker, share)
        finally:
            share.rest()
            worker_locals.tear_down(self.engine)
