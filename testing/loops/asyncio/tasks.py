"""The tasks and futures of an explored asyncio loop."""

import asyncio
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from millstream.testing.loops.asyncio.version3 import SerialFuture, SerialTask
from millstream.testing.loops.protocol import Director

TASKS: tuple[type[asyncio.Task[Any]], ...] = asyncio.Task, vars(asyncio.tasks)["_PyTask"]
"""The second is written in Python, and libraries that patch tasks use it."""

# The futures that these make carry the outcome of a task, or of a call on a thread.
_RELAYS = asyncio.shield.__code__, asyncio.wrap_future.__code__


class Tasks(asyncio.AbstractEventLoop):
    """The part of a loop that makes tasks and futures, and knows which tasks are alive.

    Like asyncio's own, it doesn't keep them alive.
    """

    watch: Callable[[asyncio.Future[Any]], None]

    def __init__(self, director: Director) -> None:
        self.next_number = itertools.count(1).__next__
        self.next_serial = itertools.count().__next__
        self._tasks: dict[int, tuple[weakref.ref[asyncio.Task[Any]], int]] = {}  # By id.
        self._factory: Any = None
        self._task_class = asyncio.Task if director.version >= 4 else SerialTask
        self._future_class = asyncio.Future if director.version >= 4 else SerialFuture

    def retire(self, task: asyncio.Task[Any]) -> None:
        """The task has ended."""
        self._tasks.pop(id(task), None)
        self.watch(task)

    def tasks(self) -> list[asyncio.Task[Any]]:
        tasks = [held() for held, _ in list(self._tasks.values())]
        return [task for task in tasks if task is not None and not task.done()]

    def number(self, turn: object = None) -> int:
        task = asyncio.current_task(self) if turn is None else task_of(turn)
        if task is None or task.done():
            return 0
        tasks, key = self._tasks, id(task)
        if key not in tasks:
            tasks[key] = weakref.ref(task, lambda _: tasks.pop(key, None)), self.next_number()
        return tasks[key][1]

    def coroutine(self, turn: object) -> Any:
        task = task_of(turn)
        return None if task is None else task.get_coro()

    # Asyncio's interface.

    def create_future(self) -> asyncio.Future[Any]:
        future: asyncio.Future[Any] = self._future_class(loop=self)
        caller = sys._getframe().f_back
        if caller is not None and (caller.f_code is _RELAYS[0] or caller.f_code is _RELAYS[1]):
            self.watch(future)
        return future

    def create_task(self, coro: Any, *, name: object = None, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any]
        options = {key: value for key, value in options.items() if value is not None}
        if self._factory is None:
            task = self._task_class(coro, loop=self, name=name, **options)  # type: ignore[arg-type]
        else:
            task = self._factory(self, coro, **options)
            if name is not None:
                task.set_name(name)
        if task.done():  # It was started eagerly, and never needed a turn.
            self.retire(task)
        else:
            self.number(task)
        return task

    def get_task_factory(self) -> Any:
        return self._factory

    def set_task_factory(self, factory: object) -> None:
        if not (factory is None or callable(factory)):
            raise TypeError("task factory must be a callable or None")
        self._factory = factory


def task_of(turn: object) -> asyncio.Task[Any] | None:
    """A task's steps and wake-ups are its own methods."""
    is_handle = isinstance(turn, asyncio.Handle)
    owner = getattr(turn._callback, "__self__", None) if is_handle else turn  # type: ignore[attr-defined]
    return owner if isinstance(owner, TASKS) else None
