"""One queue's worker processes: which of them takes a call, and when another is started.

All of this is the loop's thread's, unless it says otherwise.
"""

import math
import time
from collections.abc import Mapping
from threading import Thread, get_ident

from millstream.base import threads
from millstream.base.errors import ClosedError, DeviceError
from millstream.base.log import log_error
from millstream.base.native import Lock
from millstream.streams.engine.core import next_id
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.work import Placement
from millstream.streams.loop.bridge import Flag
from millstream.streams.remote.jobs import Job
from millstream.streams.remote.options import Processes
from millstream.streams.remote.worker import EXITING, Worker

_BLAS_VARIABLES = [
    *(f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS")),
    "VECLIB_MAXIMUM_THREADS",
]

# After a second mishap in a row, each start is put off for twice as long as the one before.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 10.0
_LONGEST_PAUSE_WITH_NO_WORKER = 0.5
_SHORT_LIFE = 1.0  # The seconds within which a worker's death, with no call made, is a mishap.


class Pool:
    """Its workers start on demand. One that has been up is replaced as soon as it ends."""

    placement = Placement.LOOP

    def __init__(
        self, engine: Engine, name: str, size: int, options: Processes, blas_threads: int | None
    ) -> None:
        self.engine = engine
        self.name = name
        self.options = options
        self.restarts = 0
        self.deadline = math.inf  # Once it is closing: when to kill what is left. Any thread's.
        self.modules: set[str] = set()  # Those that its calls have needed. Any thread's.
        self.lock = Lock()  # For its jobs' cancellations.
        self._size = size
        self._blas_threads = blas_threads
        self._workers: dict[int, Worker] = {}
        self._threads: list[Thread] = []  # A worker's outlasts its place among those.
        self._failed_at: dict[int, int] = {}  # When a start last failed, by the worker's number.
        self._idle: list[Worker] = []  # The latest goes first, while its caches are warm.
        self._waiting: dict[Job, None] = {}
        self._is_dispatching = self._has_news = False
        self._unserved = 0  # How many jobs this round of dispatching has found no free worker for.
        self._failed_starts = self._short_lives = 0  # In a row.
        self._problem: BaseException | None = None  # Why starts keep failing.
        self._hopeless = 0  # The tasks with lower ids have seen them fail, and ask for no more.
        self._watchers: dict[Flag, list[BaseException]] = {}  # Those inside `ready`.

    async def ready(self) -> None:
        problems: list[BaseException] = []
        while not problems and sum(each.is_up for each in self._workers.values()) < self._size:
            self.engine.check_open()
            while len(self._workers) < self._size:
                self._start()
            flag = self.engine.bridge.flag()
            self._watchers[flag] = problems
            try:
                await flag.wait()
            finally:
                del self._watchers[flag]
        if problems:
            raise problems[0]

    # From any thread.

    def submit(self, job: Job) -> None:
        if get_ident() != self.engine.home:
            self.engine.bridge.post(self.submit, job)
        elif job.worker is None and self._idle and not (self._waiting or self._idle[-1].iterators):
            if not job.is_cancelled:
                self._idle[-1].take(job)
        else:
            self._waiting[job] = None
            self._dispatch()

    def environment(self, number: int) -> Mapping[str, str]:
        limits = dict.fromkeys(
            _BLAS_VARIABLES if self._blas_threads else (), str(self._blas_threads)
        )
        return {**limits, **self.options.environment(number)}

    def gauges(self) -> tuple[int, int, int, int]:
        workers = self._workers.copy().values()
        busy = sum(each.job is not None for each in workers)
        return self._size, len(workers), busy, len(self._waiting)

    def retire(self, seconds: float = EXITING) -> None:
        """Have the processes exit, and kill those that are left after that long."""
        self.deadline = min(self.deadline, time.monotonic() + min(seconds, EXITING))
        for worker in self._workers.copy().values():
            worker.nudge()

    def has_ended(self) -> bool:
        return self.deadline < math.inf and not (self._workers or self._live_threads())

    def join(self) -> None:
        for thread in self._live_threads():
            thread.join()

    def _live_threads(self) -> list[Thread]:
        return [thread for thread in self._threads if thread.is_alive()]

    # For its jobs and its workers.

    def withdraw(self, job: Job) -> None:
        """It has been cancelled."""
        self._waiting.pop(job, None)
        if isinstance(worker := job.worker, Worker) and worker.job is job:
            worker.hand_over()
            worker.nudge()

    def note_idle(self, worker: Worker) -> None:
        if worker not in self._idle:
            self._idle.append(worker)
        if self._waiting:
            self._dispatch()

    def note_busy(self, worker: Worker) -> None:
        if worker in self._idle:
            self._idle.remove(worker)

    def on_back(self, worker: Worker) -> None:
        """Its thread has ended a turn, or its start-up."""
        if self.deadline < math.inf or not worker.is_up:
            return
        if worker.is_new:
            worker.is_new, self._failed_starts, self._hopeless = False, 0, 0
            self._tell_watchers()
        worker.watch()
        self.note_idle(worker)

    def on_ended(self, worker: Worker, problem: BaseException | None) -> None:
        """With a problem, it never came up."""
        self.note_busy(worker)
        worker.close()
        if self._workers.get(worker.number) is worker:
            del self._workers[worker.number]
            if problem is not None:
                self._note_failure(worker.number, problem)
            elif worker.came_up is not None and self.deadline == math.inf:
                was_short = not worker.calls and time.monotonic() - worker.came_up < _SHORT_LIFE
                self._short_lives = self._short_lives + 1 if was_short else 0
                self.restarts += 1
                self._start(worker.number)
        self._tell_watchers(problem)
        self._dispatch()

    def _note_failure(self, number: int, problem: BaseException) -> None:
        self._failed_at[number] = next_id()
        self._failed_starts += 1
        self.modules = set()  # One of them may be the cause.
        if self._failed_starts > 1:
            self._problem, self._hopeless = problem, next_id()
        if not self._watchers and (self._workers or not self._waiting or not self._hopeless):
            log_error("A worker process of queue %r failed to start.", self.name, error=problem)

    def _tell_watchers(self, problem: BaseException | None = None) -> None:
        for flag, problems in self._watchers.items():
            if problem is not None:
                problems.append(problem)
            flag.set()

    def _dispatch(self) -> None:
        """Ending one job may submit the next, so a call from inside this one only asks for more."""
        self._has_news = True
        if self._is_dispatching:
            return
        try:
            self._is_dispatching = True
            while self._has_news:
                self._has_news = False
                self._unserved = 0
                for job in list(self._waiting):
                    self._place(job)
            self._is_dispatching = False
        except BaseException:
            self._is_dispatching = False
            self.engine.bridge.post(self._dispatch)
            raise

    def _place(self, job: Job) -> None:
        worker = None if job.worker is None else self._workers.get(job.worker.number)
        if job.is_cancelled or job.is_sent or (worker is not None and worker.job is job):
            pass
        elif worker is not job.worker:
            job.finish_without_worker()
        elif (worker := worker or self._choose(job)) is not None and worker in self._idle:
            worker.take(job)
        elif not self._workers:
            job.finish(None, self._problem or ClosedError("The queue's processes have ended."))
        else:
            return
        self._waiting.pop(job, None)

    def _choose(self, job: Job) -> Worker | None:
        """One with an iterator open is the last resort. If none will do, it may start another."""
        for worker in reversed(self._idle):
            if not worker.iterators:
                return worker
        self._unserved += 1
        # A new one is up a moment before the loop hears of it.
        if self._unserved <= sum(each.is_new or not each.is_up for each in self._workers.values()):
            return self._idle[-1] if self._idle and self._failed_starts else None
        has_room = len(self._workers) < self._size and self.deadline == math.inf
        if has_room and job.node.id > self._hopeless:
            self._start()
            return None
        return self._idle[-1] if self._idle else None

    def _start(self, number: int | None = None) -> None:
        if number is None:
            vacant = (each for each in range(self._size) if each not in self._workers)
            number = min(vacant, key=lambda each: self._failed_at.get(each, 0))
        mishaps = max(self._failed_starts, self._short_lives)
        any_up = any(each.is_up for each in self._workers.values())
        longest = _LONGEST_PAUSE if any_up else _LONGEST_PAUSE_WITH_NO_WORKER
        delay = min(_FIRST_PAUSE * 2 ** min(mishaps - 2, 16), longest) if mishaps > 1 else 0
        worker = Worker(self, number, delay)
        try:
            self._workers[number] = worker
            self._threads = [*self._live_threads(), worker.thread]
            threads.start(worker.thread)
        except RuntimeError as error:
            text = f"No thread could be started for a worker process ({error})."
            problem = DeviceError(f"{text} Raise the system's limit on threads.")
            self.engine.bridge.post(self.on_ended, worker, problem)
        except BaseException:  # Ctrl-C. If the thread has started, it ends by itself.
            worker.discard()
            self.engine.bridge.post(self.on_ended, worker, None)
            raise
