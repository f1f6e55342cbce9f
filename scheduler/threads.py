"""The threaded back end: a few workers drive any number of lanes."""

import heapq
import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence

import attrs

from millstream.scheduler import blas
from millstream.streams.bridge import logger
from millstream.streams.core import Core
from millstream.streams.node import Lane, Node

# A worker draining small tasks holds the GIL, and the interpreter would take it away only after
# 5 ms. It lets go this often instead, and then also gives way to an equal that has no worker.
_SLICE_NS = 400_000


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


class _Worker:
    def __init__(self) -> None:
        self.lane: Lane | None = None  # Handed to it while it is parked. None tells it to stop.
        self.bell = threading.Lock()
        self.bell.acquire()


class Threads:
    """Workers start on demand, and park on a lock of their own when there is nothing to run."""

    inline = True
    asynchronous = False
    now = staticmethod(time.perf_counter_ns)

    def __init__(self, workers: int, *, share_blas: bool = False) -> None:
        self.workers = workers
        self._share_blas = share_blas
        self.width = min(workers, blas.usable_cores())
        self._lock = threading.Lock()  # For the rest. Taken per hand-over, never per task.
        self._threads: list[threading.Thread] = []
        self._parked: list[_Worker] = []  # The latest goes first, while its caches are warm.
        # A heap of lanes that wait for a worker. It is empty unless all of them are busy.
        self._ready: list[tuple[int, int, Lane]] = []
        self._arrivals = itertools.count()
        self._closed = False

    def start(self, core: Core) -> None:
        self._core = core
        self._execute: Callable[[Node], Sequence[Lane] | None] = core.execute

    def run(self, node: Node) -> object:
        return self._core.call(node)

    @property
    def started(self) -> int:
        return len(self._threads)

    def statistics(self) -> WorkerStatistics:
        with self._lock:
            started = 0 if self._closed else len(self._threads)
            busy = started - len(self._parked)
            return WorkerStatistics(self.workers, started, busy, len(self._ready))

    def spare(self) -> int:
        return self.width - (len(self._threads) - len(self._parked) + len(self._ready))

    def wake(self, lane: Lane) -> None:
        with self._lock:
            if self._parked:
                worker = self._parked.pop()
                worker.lane = lane
                worker.bell.release()
                return
            if self._closed:
                return
            if len(self._threads) < self.workers and self._spawn(lane):
                return
            if not (lane.queue and self._core.suits_loop(lane.queue[0])):
                heapq.heappush(self._ready, (lane.priority, next(self._arrivals), lane))
                return
        # The busy workers may be waiting for this very task, so the loop takes it.
        self._core.bridge.post(self._core.advance, lane)

    def _spawn(self, lane: Lane) -> bool:
        worker = _Worker()
        worker.lane = lane
        name = f"millstream-worker-{len(self._threads)}"
        # A daemon, so that a device left open can't keep the interpreter from exiting.
        thread = threading.Thread(target=self._serve, args=(worker,), name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            if not self._threads:
                raise
            self.workers = len(self._threads)
            logger.warning("The system allows no more threads; using %d workers.", self.workers)
            return False
        self._threads.append(thread)
        return True

    def close(self, *, wait: bool) -> None:
        with self._lock:
            self._closed = True
            parked, self._parked = self._parked, []
        for worker in parked:
            worker.bell.release()
        if wait:
            for thread in self._threads:
                thread.join()

    def _serve(self, worker: _Worker) -> None:
        share = blas.Share(automatic=self._share_blas)
        try:
            while worker.lane is not None:
                if share.computes:
                    share.begin()
                self._drive(worker, share)
                if share.computes:
                    share.rest()
                with self._lock:
                    if self._ready:
                        worker.lane = heapq.heappop(self._ready)[2]
                        continue
                    if self._closed:
                        return
                    self._parked.append(worker)
                worker.bell.acquire()
        finally:
            share.rest()
            self._core.locals.close()

    def _drive(self, worker: _Worker, share: blas.Share) -> None:
        """Run the worker's lane, and those that it unblocks, until none of them can go on."""
        core, execute, ready, now = self._core, self._execute, self._ready, self.now
        lane, worker.lane = worker.lane, None
        assert lane is not None
        if ready and self._outranked(lane, expired=False):
            core.pass_on([lane])
            return
        slice_end = now() + _SLICE_NS
        node = core.begin(lane)
        while node is not None:
            woken = execute(node)
            if woken is None:
                return
            expired = (node.ended or now()) > slice_end
            if expired:
                share.worked(now() - slice_end + _SLICE_NS)
                if woken:
                    core.pass_on(woken)
                    woken = ()
                if lane.queue:
                    time.sleep(0)
                slice_end = now() + _SLICE_NS
            if woken and len(woken) == 1 and woken[0].priority == lane.priority and not ready:
                heir = woken[0]
                node = core.begin(lane)
                # Going on with the lane that this one has unblocked saves waking another worker.
                if node is None and heir.core is core:
                    lane = heir
                    node = core.begin(lane)
                else:
                    core.pass_on(woken)
                continue
            if woken:
                core.pass_on(woken)
            if ready and self._outranked(lane, expired):
                core.pass_on([lane])
                return
            node = core.begin(lane)

    def _outranked(self, lane: Lane, expired: bool) -> bool:
        try:
            priority = self._ready[0][0]
        except IndexError:  # Another worker has just taken it.
            return False
        return priority < lane.priority or (expired and priority == lane.priority)
