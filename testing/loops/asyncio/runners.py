"""One thread's turns: how it is stopped and resumed, and what it waits for."""

import contextvars
import functools
import math
import threading
from collections.abc import Callable, Iterator

import attrs

from millstream.base.native import thread_frames
from millstream.base.sites import Site
from millstream.testing.loops.asyncio.blocking import really_acquire
from millstream.testing.loops.protocol import LAG, PATIENCE, Delay
from millstream.testing.places import cite, package

_GLANCE = 0.005


class Signal:
    """An event that clears itself as it is heard, and whose waits are always real."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def ring(self) -> None:
        try:
            self._lock.release()
        except RuntimeError:  # It has been rung already.
            return

    def wait(self, seconds: float) -> bool:
        return really_acquire(self._lock, True, seconds)


@attrs.define(eq=False)
class Wait:
    what: str  # As in a `Delay`. If it is empty, the thread resumes without the director's say.
    site: Site | None
    is_over: Callable[[], bool] = lambda: True
    deadline: float = math.inf

    @staticmethod
    def never() -> bool:
        return False

    def __str__(self) -> str:
        return self.what if self.site is None else f"{self.what}  {cite(self.site)}"

    def due(self, now: float) -> float:
        return now if self.is_over() else self.deadline

    def is_timeout(self) -> bool:
        return self.deadline < math.inf and self.is_over is not Wait.never


@attrs.define(eq=False)
class Runner:
    """A thread that the program started, or one call on a worker of some pool."""

    number: int
    name: str  # That of its function.
    site: Site | None
    is_call: bool = False
    thread: threading.Thread | None = None  # Once it has begun.
    wait: Wait | None = None  # Set by its thread, and cleared by whoever resumes it.
    delay: Delay | None = None  # While the director has it on offer.
    ready_at: float = math.inf  # When it could first have gone on from its latest wait.
    due: float = 0.0  # When its latest wait was to end, as of its beginning.
    steps: int = 0
    # How late its next step may be. Lateness uses this up and waiting restores it, or a series of
    # short sleeps could outlast any timeout.
    slack: float = LAG
    queued: bool = False  # It is a call, and its pool has no worker for it yet.
    returned: bool = False  # It is a call, and only hands over its outcome from now on.
    ended: bool = False
    loose: bool = False  # It has run for too long, and nobody waits for its next stop.
    free: bool = False  # It will never stop again.
    doomed: bool = False  # It is to unwind as it resumes.
    _turn: Signal = attrs.field(factory=Signal)
    _stopped: Signal = attrs.field(factory=Signal)

    def is_running(self) -> bool:
        return self.wait is None and not (self.ended or self.queued)

    def stop_at(self, wait: Wait) -> None:
        self.ready_at, self.loose, self.wait = math.inf, False, wait
        self._stopped.ring()

    def await_turn(self) -> bool:
        """Returns False if that takes long."""
        return self.free or self._turn.wait(PATIENCE)

    def resume(self) -> None:
        self.wait = None
        self._turn.ring()

    def set_free(self) -> None:
        self.free = True
        self.resume()

    def end(self) -> None:
        self.ended = True
        self._stopped.ring()

    def await_stop(self) -> Iterator[None]:
        """Yields now and then, until it has stopped or is left to run loose."""
        waited = 0.0
        while self.is_running() and not (self.loose or self.free):
            if not self._stopped.wait(_GLANCE) and self.is_running():
                waited += _GLANCE
                self.loose = waited > PATIENCE or self._runs_a_loop()
                yield
        if self.ended and self.thread is not None and not self.is_call:
            self.thread.join(PATIENCE)  # So that `is_alive` doesn't depend on the machine's speed.

    def _runs_a_loop(self) -> bool:
        if self.is_call or self.thread is None:
            return False
        frame = thread_frames().get(self.thread.ident or 0)
        return frame is not None and package(frame) == "selectors"


class Worker(threading.Thread):
    """Runs jobs until one returns False. As a daemon, it lets Python exit if one never ends."""

    def __init__(self) -> None:
        super().__init__(name="millstream to_thread", daemon=True)
        self._jobs: list[Callable[[], bool]] = []
        self._given = Signal()
        self.start()

    def give(self, job: Callable[[], bool]) -> None:
        self._jobs.append(job)
        self._given.ring()

    def retire(self) -> None:
        """It must have no job, or be at the very end of one."""
        self.give(bool)
        self.join()

    def run(self) -> None:
        while self._given.wait(-1) and self._jobs.pop()():
            pass


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):  # `to_thread` gives a context's `run` one.
        is_run = isinstance(getattr(function.func, "__self__", None), contextvars.Context)
        function = function.args[0] if is_run and function.args else function.func
    return getattr(function, "__name__", type(function).__name__)
