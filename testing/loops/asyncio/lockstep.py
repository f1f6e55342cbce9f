"""The threads of `to_thread` and `run_in_executor`, kept in step with an explored asyncio loop.

They are real, so that a call may block, or come back to the loop and wait for it. But the loop goes
on only while each has ended or is blocked, and what they send it arrives when the director says.
"""

import concurrent.futures.thread
import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Executor, ThreadPoolExecutor
from types import FrameType
from typing import Any, Literal

import attrs

from millstream.base.sites import Site
from millstream.testing.loops.asyncio.anyio_workers import (
    busy_workers,
    dismiss,
    is_idle,
    is_shared,
    is_stopping,
    is_worker,
)
from millstream.testing.loops.protocol import Delay, Director, Outside

PATIENCE = 2.0
"""The real seconds to wait for a thread, or for I/O, before going on without it."""

_GLANCE = 50e-6
_LONGEST_GLANCE = 0.005
_WAIT = threading.Condition.wait.__code__  # Events, queues, semaphores and futures all end here.
_IDLE_WORKER = vars(concurrent.futures.thread)["_worker"].__code__


@attrs.define(eq=False)
class _Runner:
    """One call on a thread, or all the calls of an anyio worker that belongs to the loop."""

    number: int  # Until the loop has noticed a call of anyio's, 0.
    site: Site | None
    thread: threading.Thread | None = None  # Until its call has begun, None.
    outbox: deque[Callable[[], object]] = attrs.field(factory=deque)  # The thread appends.
    over: threading.Event = attrs.field(factory=threading.Event)  # Set after its last append.
    offered: bool = False  # Whether the director has the first in its outbox.
    loose: bool = False  # It has run for too long to be waited for.

    def is_over(self) -> bool:
        return self.over.is_set() or (self.thread is not None and not self.thread.is_alive())

    def state(self) -> Literal["still", "timed", "running"]:
        if self.is_over() or is_idle(self.thread):
            return "still"
        return "running" if self.thread is None else _state(self.thread)


@attrs.define
class _Pool:
    """Calls take an executor's workers in the order that they came."""

    free: float
    line: deque[Callable[[], bool]] = attrs.field(factory=deque)  # Each says if it took one.

    def admit(self) -> None:
        while self.free and self.line:
            self.free -= self.line.popleft()()


class Lockstep:
    def __init__(
        self, director: Director, next_number: Callable[[], int], rouse: Callable[[], None]
    ) -> None:
        self.calls = 0  # Those whose outcome the loop has yet to get.
        self._runners: list[_Runner] = []  # Those that have begun, and may have more to send.
        self._of_anyio: dict[threading.Thread, _Runner] = {}  # Any thread adds to it.
        self._strangers = busy_workers()  # Their calls began before this run.
        self._director = director
        self._next_number = next_number
        self._rouse = rouse
        self._pools: dict[Executor | None, _Pool] = {}

    def call(
        self,
        executor: Executor | None,
        function: Callable[[], object],
        site: Site,
        wanted: Callable[[], bool],
        deliver: Callable[[object, BaseException | None], object],
    ) -> None:
        """Run `function` on a thread, unless it is no longer `wanted` when one is free for it."""
        runner = _Runner(self._next_number(), site)
        pool = self._pools.setdefault(executor, _Pool(getattr(executor, "_max_workers", 1e9)))

        def take_a_worker() -> bool:
            if not wanted():
                self.calls -= 1
                return False
            start = functools.partial(self._start, runner, executor, body)
            what = "the body of a call on a thread"
            self._director.add_delay(Delay("thread", runner.number, start, what, site))
            return True

        def body() -> None:
            runner.thread = threading.current_thread()
            try:
                runner.outbox.append(functools.partial(end, function(), None))
            except BaseException as error:
                runner.outbox.append(functools.partial(end, None, error))
            runner.over.set()
            self._rouse()

        def end(result: object, error: BaseException | None) -> None:
            self.calls -= 1
            deliver(result, error)
            pool.free += 1
            pool.admit()

        self.calls += 1
        pool.line.append(take_a_worker)
        pool.admit()

    def send(self, arrive: Callable[[], object]) -> bool:
        """From any thread: have `arrive` called in its turn. False if the thread isn't of these."""
        thread = threading.current_thread()
        if is_worker(thread):
            self._of_anyio.setdefault(thread, _Runner(0, None, thread)).outbox.append(arrive)
            return True
        for runner in self._runners.copy():
            if runner.thread is thread and not runner.over.is_set():
                runner.outbox.append(arrive)
                return True
        return False

    def settle(self) -> None:
        """Wait until no thread can go on by itself, and offer what they have sent."""
        self._notice_anyio()
        if not self._runners:
            return
        # One may wake another that has been looked at already.
        while any([self._wait_for(runner) for runner in self._runners]):  # noqa: C419
            pass
        for thread in self._of_anyio.copy():
            if is_idle(thread) and is_shared(thread):
                self._of_anyio.pop(thread).over.set()  # Its next call may overtake this one's word.
        self._runners = [each for each in self._runners if not each.is_over() or each.outbox]
        for runner in self._runners:
            self._offer(runner)

    def outside(self, threads: Collection[threading.Thread]) -> Outside:
        states = {runner.state() for runner in self._runners}
        if "running" in states or any(runner.outbox for runner in self._runners):
            return "surely"
        ours = {runner.thread for runner in self._runners}
        others = [thread for thread in threads if thread not in ours and not _is_spent(thread)]
        return "perhaps" if "timed" in states or others else "nothing"

    def dismiss(self) -> None:
        """The run is over. Anyio's workers would keep the interpreter from exiting."""
        for thread in self._of_anyio.copy():
            dismiss(thread)

    def _notice_anyio(self) -> None:
        """A call that the last turn began is either still busy, or has sent its result."""
        busy = busy_workers()
        self._strangers &= busy
        for thread in busy - self._strangers:
            self._of_anyio.setdefault(thread, _Runner(0, None, thread))
        for runner in self._of_anyio.copy().values():
            if not runner.number:
                runner.number = self._next_number()
                self._runners.append(runner)

    def _start(self, runner: _Runner, executor: Executor | None, body: Callable[[], None]) -> None:
        self._runners.append(runner)
        # A pool of threads may have set them up for the call. Any other executor is left out.
        if isinstance(executor, ThreadPoolExecutor) and not executor._shutdown:
            executor.submit(body)
        else:
            _CallThread(target=body, name="millstream to_thread", daemon=True).start()
        self.settle()

    def _wait_for(self, runner: _Runner) -> bool:
        """Returns whether there was anything to wait for."""
        if runner.state() != "running":
            runner.loose = False
            return False
        if runner.loose:
            return False
        glance, limit = _GLANCE, time.monotonic() + PATIENCE
        while not runner.over.wait(glance) and runner.state() == "running":
            glance = min(1.5 * glance, _LONGEST_GLANCE)
            if time.monotonic() > limit:
                runner.loose = True
                break
        return True

    def _offer(self, runner: _Runner) -> None:
        if runner.outbox and not runner.offered:
            runner.offered = True
            arrive = functools.partial(self._arrive, runner)
            what = "the word from a call on a thread"
            self._director.add_delay(Delay("thread", runner.number, arrive, what, runner.site))

    def _arrive(self, runner: _Runner) -> None:
        runner.offered = False
        runner.outbox.popleft()()
        self._offer(runner)


class _CallThread(threading.Thread):
    """Runs one call. It may outlive that by a moment."""


def _frame(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0)


def _state(thread: threading.Thread) -> Literal["still", "timed", "running"]:
    frame = _frame(thread)
    if frame is None or frame.f_code is not _WAIT:
        return "running"
    # A waiter is on its condition's list from just before it blocks until it is notified.
    names: dict[str, Any] = dict(frame.f_locals)
    if "saved_state" not in names or names["waiter"] not in names["self"]._waiters:
        return "running"
    return "still" if names["timeout"] is None else "timed"


def _is_spent(thread: threading.Thread) -> bool:
    """Whether it is a worker that has nothing to do, or is on its way out."""
    if isinstance(thread, _CallThread) or is_idle(thread) or is_stopping(thread):
        return True
    frame = _frame(thread)
    return frame is None or frame.f_code is _IDLE_WORKER
