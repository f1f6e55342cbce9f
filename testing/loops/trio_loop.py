"""Runs trio with the order of its tasks, and its clock, in a director's hands.

All use of trio's private names is in this module. Trio takes its run queue as one batch and
shuffles it by a generator that every thread shares. This puts in its place, for one run only, a
queue that hands over one task at a time.
"""

import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any

import attrs
import trio
from trio._core._run import GLOBAL_RUN_CONTEXT, Deadlines
from trio.lowlevel import Task

from millstream.streams.loop.trio_bridge import TrioBridge
from millstream.testing.loops.protocol import (
    Abandoned,
    Delay,
    Director,
    Loop,
    Outside,
    is_short,
    unwind,
)
from millstream.testing.places import await_frames, whereabouts

_FOR_EVER = 1e9
_SLEEP = trio.sleep_until.__code__


class _Bridge(TrioBridge):
    """Hands the loop's callbacks to the director. They would otherwise come through a socket."""

    def __init__(self, director: Director) -> None:
        super().__init__(with_doorbell=False)
        self._director = director

    def wake_loop(self) -> None:
        self._director.soon(functools.partial(self._director.add_callbacks, self.answer))

    def watch_for_stalls(self, thread: int) -> None:
        """Virtual time doesn't pass within a turn."""


class _Deadlines(Deadlines):
    """Tells the director of short timeouts."""

    def __init__(self, director: Director) -> None:
        super().__init__()
        self._director = director

    def add(self, deadline: float, cancel_scope: trio.CancelScope) -> None:
        Deadlines.add(self, deadline, cancel_scope)
        if is_short(deadline - self._director.seconds) and not _is_in_sleep():
            self._director.add_short_timeout(
                deadline, lambda: cancel_scope._registered_deadline == deadline
            )


class TrioLoop(Loop, trio.abc.Clock):
    """One run of trio. It is also that run's clock, and its run queue."""

    def __init__(self, director: Director) -> None:
        self._director = director
        self._own: list[Task] = []  # Trio's own tasks, whose order is no choice.
        self._runner: Any = None
        self._deadlines = _Deadlines(director)
        self._scope = trio.CancelScope()
        self._numbers: dict[Task, int] = {}
        self._oversleeping: dict[Task, Delay] = {}
        self._stranded: list[Task] = []

    def run(self, main: Callable[[], Awaitable[None]]) -> None:
        self._older_threads = set(threading.enumerate())
        try:
            trio.run(self._main, main, clock=self)
        except trio.TrioInternalError as error:
            if not isinstance(error.__cause__, Abandoned):
                raise
            for task in self._stranded:
                for nursery in task.child_nurseries:
                    nursery._children.clear()  # Or it would complain of them when it is collected.
                unwind(task.coro)
        finally:
            self._runner = None

    async def _main(self, main: Callable[[], Awaitable[None]]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self.bridge = bridge = _Bridge(self._director)
        bridge.install()
        with self._scope:
            await main()

    def cancel(self) -> None:
        self._scope.cancel()

    def abandon(self) -> Abandoned:
        self._stranded = [*self.tasks()[::-1], *self._runner.tasks]
        return Abandoned()

    def rouse(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(int)

    def sleep(self, seconds: float) -> bool:
        # A function on a stream runs on this thread too, but only for want of a worker.
        if not trio.lowlevel.in_trio_task() or self._is_own(trio.lowlevel.current_task()):
            return False
        time.sleep(seconds)  # A real thread may need the time.
        self._director.block_until(self._director.seconds + seconds)
        return True

    def tasks(self) -> list[Task]:
        tasks = [task for task in self._runner.tasks if not self._is_own(task)]
        return sorted(tasks, key=lambda task: task._counter)

    def number(self, turn: Task | None = None) -> int:
        numbers = self._numbers
        return numbers.setdefault(turn or trio.lowlevel.current_task(), len(numbers) + 1)

    def coroutine(self, turn: Task) -> Any:
        return turn.coro

    def next_deadline(self) -> float:
        return self._deadlines.next_deadline()

    def timeouts(self) -> list[float]:
        sleeps = {task._cancel_status._scope for task in self._runner.tasks if _sleeps(task)}
        scopes = {scope for _, _, scope in self._deadlines._heap} - sleeps
        return [due for scope in scopes if (due := scope._registered_deadline) < math.inf]

    def outside(self) -> Outside:
        if trio.to_thread.current_default_thread_limiter().borrowed_tokens:
            return "surely"
        threads = set(threading.enumerate()) - self._older_threads
        # Trio's workers bear this name only while they have nothing to do.
        busy = any(not thread.name.startswith("Trio thread") for thread in threads)
        return "perhaps" if busy or self.awaits_io() else "nothing"

    def awaits_io(self) -> bool:
        counts = attrs.asdict(self._runner.io_manager.statistics(), recurse=False)
        waiting = sum(count for name, count in counts.items() if name.startswith("tasks_waiting"))
        return bool(waiting > 1)  # Trio itself always waits on one socket.

    @staticmethod
    def is_missed_by(error: BaseException) -> bool:
        return type(error) is RuntimeError and "must be called from async context" in str(error)

    def _is_own(self, task: Task) -> bool:
        return task.parent_nursery is None or task.name == "<TrioToken.run_sync_soon task>"

    # As the clock.

    def start_clock(self) -> None:
        self._runner = GLOBAL_RUN_CONTEXT.runner
        self._runner.runq = self
        self._runner.deadlines = self._deadlines

    def current_time(self) -> float:
        return self._director.seconds

    def deadline_to_sleep_time(self, deadline: float) -> float:
        if deadline <= self._director.seconds:
            return 0
        if self._runner.entry_queue.size() or self._runner.waiting_for_idle:
            return _FOR_EVER  # Trio cuts that short by itself.
        return self._director.idle(deadline)

    # As the run queue.

    def append(self, task: Task) -> None:
        if self._is_own(task):
            self._own.append(task)
        # Outside any task, trio is expiring deadlines.
        elif self._director.jitter and not trio.lowlevel.in_trio_task() and _sleeps(task):
            self._oversleep(task)
        else:
            self._director.add_task(task)

    def __len__(self) -> int:
        return len(self._own) or self._director.can_go_on()

    def __iter__(self) -> Iterator[Task]:
        if self._own:
            return iter((self._own.pop(),))
        if self._oversleeping:
            self._wake_the_cancelled()
        # What the director runs, such as callbacks, expects to be inside some task.
        GLOBAL_RUN_CONTEXT.task = self._runner.init_task
        try:
            task = self._director.next_task()
        finally:
            del GLOBAL_RUN_CONTEXT.task
        return iter(() if task is None else (task,))

    def clear(self) -> None:
        pass

    # Sleeps that overrun.

    def _oversleep(self, task: Task) -> None:
        place, wake = whereabouts(task.coro), functools.partial(self._wake, task)
        delay = Delay("sleep", self.number(task), wake, "the end of a sleep", place and place[1])
        self._oversleeping[task] = delay
        self._director.add_delay(delay)

    def _wake(self, task: Task) -> None:
        self._director.withdraw(self._oversleeping.pop(task))
        self._director.add_task(task)

    def _wake_the_cancelled(self) -> None:
        """To trio they are awake already, so it doesn't tell of a scope around their sleep."""
        for task in list(self._oversleeping):
            if (around := task._cancel_status.parent) and around.effectively_cancelled:
                self._wake(task)


def _is_in_sleep() -> bool:
    """Whether the calling task is beginning a sleep."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _SLEEP:
        frame = frame.f_back
    return frame is not None


def _sleeps(task: Task) -> bool:
    return any(frame.f_code is _SLEEP for frame in await_frames(task.coro))
