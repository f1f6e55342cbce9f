"""Runs trio with the order of its tasks, and its clock, in a director's hands.

All use of trio's private names is in this module. Trio takes its run queue as one batch and
shuffles it by a generator that every thread shares. This puts in its place, for one run only, a
queue that hands over one task at a time.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Protocol

import attrs
import trio
from trio._core._run import GLOBAL_RUN_CONTEXT
from trio.lowlevel import Task

_FOR_EVER = 1e9


class Director(Protocol):
    seconds: float
    """What trio's clock shows."""

    def add_task(self, task: Task) -> None:
        """The task can take a step."""

    def can_go_on(self) -> bool: ...

    def next_task(self) -> Task | None:
        """The task that is to step now, if any. Other things may be done first."""

    def idle(self, deadline: float) -> float:
        """Nothing can go on. Returns the real seconds to wait for I/O or other threads."""


class _Abandoned(BaseException):
    pass


class Loop(trio.abc.Clock):
    """One run of trio. It is also that run's clock, and its run queue."""

    def __init__(self, director: Director) -> None:
        self._director = director
        self._own: list[Task] = []  # Trio's own tasks, whose order is no choice.
        self._runner: Any = None
        self._stranded: list[Task] = []

    def run(self, main: Callable[[], Awaitable[None]]) -> None:
        try:
            trio.run(main, clock=self)
        except trio.TrioInternalError as error:
            if not isinstance(error.__cause__, _Abandoned):
                raise
            for task in self._stranded:
                _close(task)
        finally:
            self._runner = None

    def abandon(self) -> BaseException:
        """What the director raises to end the run, when its tasks can't be made to."""
        self._stranded = [*self.tasks()[::-1], *self._runner.tasks]
        return _Abandoned()

    def tasks(self) -> list[Task]:
        """The program's living tasks, oldest first."""
        tasks = [task for task in self._runner.tasks if not self._is_own(task)]
        return sorted(tasks, key=lambda task: task._counter)

    def next_deadline(self) -> float:
        deadline: float = self._runner.deadlines.next_deadline()
        return deadline

    def awaits_io(self) -> bool:
        counts = attrs.asdict(self._runner.io_manager.statistics())
        waiting = sum(count for name, count in counts.items() if name.startswith("tasks_waiting"))
        return bool(waiting > 1)  # Trio itself always waits on one socket.

    def _is_own(self, task: Task) -> bool:
        return task.parent_nursery is None or task.name == "<TrioToken.run_sync_soon task>"

    # As the clock.

    def start_clock(self) -> None:
        self._runner = GLOBAL_RUN_CONTEXT.runner
        self._runner.runq = self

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
        else:
            self._director.add_task(task)

    def __len__(self) -> int:
        return len(self._own) or self._director.can_go_on()

    def __iter__(self) -> Iterator[Task]:
        if self._own:
            return iter((self._own.pop(),))
        # What the director runs, such as callbacks, expects to be inside some task.
        GLOBAL_RUN_CONTEXT.task = self._runner.init_task
        try:
            task = self._director.next_task()
        finally:
            del GLOBAL_RUN_CONTEXT.task
        return iter(() if task is None else (task,))

    def clear(self) -> None:
        pass


def _close(task: Task) -> None:
    """Unwind a task whose loop has gone. Each `finally` that awaits needs another push."""
    for nursery in task.child_nurseries:
        nursery._children.clear()  # Or it would complain of them when it is collected.
    for _ in range(100):
        if getattr(task.coro, "cr_frame", None) is None:
            return
        with contextlib.suppress(BaseException):
            task.coro.close()
