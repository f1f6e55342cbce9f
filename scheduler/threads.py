"""The threaded back end: a few workers drive any number of lanes.

Only one worker at a time is on its way to the lanes that are ready. When it takes one and leaves
others, it rouses the next. So no lane waits while a worker sleeps, and yet a burst of tiny tasks
wakes one thread or two, rather than one for each.
"""

import heapq
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from queue import SimpleQueue

import attrs

from millstream.base import native
from millstream.base.errors import DeviceError
from millstream.base.locks import Lock
from millstream.base.log import logger
from millstream.scheduler import blas
from millstream.streams import locals as worker_locals
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.node import Lane, Node
from millstream.streams.engine.roles import Executor

# A worker draining small tasks holds the GIL, and the interpreter would take it away only after
# 5 ms, or never if the worker is compiled. It lets go this often instead, and then also gives way
# to an equal that has no worker.
_SLICE_NS = 400_000
_PATIENCE = 1.0  # Seconds.

_has_gil = getattr(sys, "_is_gil_enabled", lambda: True)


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
    """It is parked, or on its way to the ready lanes, or else busy."""

    def __init__(self) -> None:
        self.bell: SimpleQueue[None] = SimpleQueue()  # A ring too many only wakes it for nothing.
        self.busy = False
        self.slice_end = 0


class Threads(Executor):
    """Workers start on demand, and park when there is nothing to run."""

    def __init__(
        self,
        workers: int,
        *,
        share_blas: bool = False,
        asynchronous: bool = False,
        parent: "Threads | None" = None,
    ) -> None:
        width = min(workers, blas.usable_cores())
        Executor.__init__(
            self,
            shares_loop=True,
            asynchronous=asynchronous,
            wraps_work=asynchronous,
            width=width,
        )
        self._limit = workers
        self._share_blas = share_blas
        self._threads: list[threading.Thread] = []
        self._lock = Lock(self._rouse_all)  # For the rest.
        self._workers: list[_Worker] = []  # One counts from before its thread starts.
        self._parked: list[_Worker] = []  # The latest goes first, while its caches are warm.
        self._busy = 0
        self._arrivals = 0  # `ready` is a heap of lanes, each after its rank and its number.
        self._warned = False
        # An executor that is set apart has only threads of its own, and asks its parent the rest.
        self._parent = self if parent is None else parent
        self._apart: dict[Threads, None] = {}

    def start(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def has_threads(self) -> bool:
        return True

    def set_apart(self, threads: int) -> Executor:
        for ended in [each for each in self._apart if each._has_ended()]:
            del self._apart[ended]
        child = Threads(threads, asynchronous=self.asynchronous, parent=self)
        child.start(self._engine)
        self._apart[child] = None
        return child

    def retire(self) -> None:
        self._lock.call(self._stop)

    def is_exhausted(self, waiting: int) -> bool:
        return waiting >= self._limit

    def spare(self) -> int:
        return self.width - self._busy - len(self.ready)

    def statistics(self) -> WorkerStatistics:
        return self._lock.call(self._statistics)

    def wake(self, lane: Lane) -> None:
        recruits: list[_Worker] = []
        try:
            if not self._lock.apply(self._enqueue, (lane, recruits)):
                self._pass_on(lane)
            elif recruits:
                self._start(recruits[0])
        except BaseException as error:
            if recruits:
                self._dismiss(recruits[0], error)
            if not (recruits and isinstance(error, RuntimeError)):
                raise

    def close(self, wait: bool) -> None:
        self._lock.call(self._stop)
        for child in self._apart.copy():
            child.retire()
        for child in self._apart.copy():
            # An idle one's thread may have a process to end, which must not outlive the device.
            child._join(None if wait else 0 if child._busy else _PATIENCE)
        if wait:
            self._join(None)

    def issue(self, node: Node) -> Sequence[Lane]:
        """On an asynchronous device, in place of `engine.execute`."""
        raise NotImplementedError

    def attach_thread(self) -> None:
        """A worker's thread has started."""

    def _pass_on(self, lane: Lane) -> None:
        if self.closed and self._parent is not self:
            self._parent.wake(lane)  # Only markers are left on it.
        else:
            # The busy workers may be waiting for this very task, so the loop takes it.
            self._engine.bridge.post(self._engine.advance, lane)

    def _has_ended(self) -> bool:
        return self.closed and not any(thread.is_alive() for thread in self._threads)

    def _join(self, seconds: float | None) -> None:
        for thread in self._threads.copy():
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(seconds)

    # Under the lock.

    def _stop(self) -> None:
        self.closed = True
        self._rouse_all()

    def _enqueue(self, lane: Lane, recruits: list[_Worker]) -> bool:
        """False if another is to take the lane. A worker to be started is added to `recruits`."""
        if self.closed and self._parent is not self:
            return False
        suits_loop = self._engine.suits_loop(lane)
        if len(self.ready) >= len(self._workers) - self._busy and not self.closed:
            if len(self._workers) < self._limit:
                recruits.append(_Worker())
                self._workers.append(recruits[0])
            elif suits_loop:
                return False
        self._arrivals += 1
        # No later lane may take the worker that is free for it, and then wait for it.
        rank = -math.inf if suits_loop else lane.priority
        heapq.heappush(self.ready, (rank, self._arrivals, lane))
        self._rouse_one()
        return True

    def _rouse_one(self) -> None:
        if self._parked and len(self._parked) + self._busy == len(self._workers):
            self._parked.pop().bell.put(None)

    def _rouse_all(self) -> None:
        self._parked.clear()
        for worker in self._workers:
            worker.bell.put(None)

    def _next(self, worker: _Worker) -> Lane | None:
        """A lane for the worker. With none, it is parked, unless it is to stop."""
        if worker.busy:
            worker.busy = False
            self._busy -= 1
        elif worker in self._parked:
            self._parked.remove(worker)
        elif worker not in self._workers:
            return None
        if not self.ready:
            self._parked.append(worker)
            return None
        worker.busy = True
        self._busy += 1
        lane: Lane = heapq.heappop(self.ready)[2]
        if self.ready:
            self._rouse_one()
        return lane

    def _outranks(self, lane: Lane, expired: bool) -> bool:
        """Whether a lane that no other worker is free for is to go before this one."""
        if len(self.ready) <= len(self._workers) - self._busy:
            return False
        rank: float = self.ready[0][0]
        return rank < lane.priority or (expired and rank == lane.priority)

    def _strike_off(self, worker: _Worker) -> list[Lane]:
        """Returns the ready lanes, if no worker is left for them."""
        if worker in self._workers and not worker.busy:
            self._workers.remove(worker)
            worker.bell.put(None)
            self._rouse_all()
        if self._workers:
            return []
        lanes = [entry[2] for entry in sorted(self.ready)]
        self.ready.clear()
        return lanes

    def _statistics(self) -> WorkerStatistics:
        started = 0 if self.closed else len(self._workers)
        demand = self._busy + len(self.ready)
        return WorkerStatistics(
            self._limit, started, min(demand, started), max(0, demand - started)
        )

    # Starting and serving.

    def _start(self, worker: _Worker) -> None:
        name = f"millstream-{'worker' if self._parent is self else 'own'}-{len(self._workers) - 1}"
        # A daemon, so that a device left open can't keep the interpreter from exiting.
        args = self._engine, self._serve, worker
        thread = threading.Thread(target=worker_locals.serve, args=args, name=name, daemon=True)
        self._threads.append(thread)  # First, since Ctrl-C may come while it starts.
        try:
            thread.start()
        except RuntimeError:
            self._threads.remove(thread)
            raise

    def _dismiss(self, worker: _Worker, cause: BaseException) -> None:
        """Its thread has not started, or may not have. A later wake will try again."""
        lanes = self._lock.call(self._strike_off, worker)
        if not isinstance(cause, RuntimeError):
            self._engine.wake(lanes)
        elif not (lanes or self._warned):
            self._warned = True
            logger.warning("The system allows no more threads just now, so workers are short.")
        for lane in lanes if isinstance(cause, RuntimeError) else ():
            error = DeviceError(
                f"No worker thread could be started ({cause}). Raise the system's limit on threads "
                "or on memory, and submit the task again."
            )
            self._engine.bridge.post(self._engine.reject, lane, error)

    def _serve(self, worker: _Worker) -> None:
        self._parent.attach_thread()
        share = blas.Share(automatic=self._share_blas)
        try:
            while True:
                lane = self._lock.call(self._next, worker)
                if lane is not None:
                    self._work(worker, lane, share)
                    lane = None
                if (self.closed and not self.ready) or worker not in self._workers:
                    return
                if not self.closed:
                    worker.bell.get()
        finally:
            share.rest()

    def _work(self, worker: _Worker, lane: Lane | None, share: blas.Share) -> None:
        """Drive lanes until none is ready, and the worker is parked."""
        if share.computes:
            share.begin()
        worker.slice_end = native.clock() + _SLICE_NS
        while lane is not None:
            self._drive(worker, lane, share)
            lane = self._lock.apply(self._next, (worker,))
        if share.computes:
            share.rest()

    def _drive(self, worker: _Worker, lane: Lane, share: blas.Share) -> None:
        """Run a lane, and those that it unblocks, until none of them can go on."""
        engine = self._engine
        node = engine.begin(lane, self)
        while node is not None:
            if self.asynchronous:
                lanes = self._parent.issue(node)
            else:
                lanes = engine.execute(node, False, worker.slice_end)
            if len(lanes) > 1:
                engine.wake(lanes[:-1])
            expired = native.clock() > worker.slice_end
            if expired:
                self._end_slice(worker, share, len(lanes) > 0)
            node = self._go_on(lanes[-1], expired) if lanes else None

    def _go_on(self, lane: Lane, expired: bool) -> Node | None:
        if lane.next_executor() is not self:
            self._engine.wake_lane(lane)
        elif len(self.ready) and self._lock.apply(self._outranks, (lane, expired)):
            self.wake(lane)
        else:
            return self._engine.begin(lane, self)
        return None

    def _end_slice(self, worker: _Worker, share: blas.Share, has_more: bool) -> None:
        share.worked(native.clock() - worker.slice_end + _SLICE_NS)
        if (has_more or self.ready) and _has_gil():
            time.sleep(0)
        worker.slice_end = native.clock() + _SLICE_NS
