"""Asyncio's tasks and futures, made to act alike in every run.

Asyncio and anyio keep tasks in sets, which they go through to cancel or to start waiting. By
default that order follows from addresses in memory, and no schedule could replay it.
"""

import asyncio
import itertools
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from millstream.testing.loops.protocol import Director
from millstream.testing.places import package


class Keeper(Protocol):
    """The loop, as its tasks see it."""

    def cancel_in_order(self, number: int, cancel: Callable[[], bool]) -> bool:
        """Call `cancel`, which is one of several whose order is left to chance."""


class SerialFuture(asyncio.Future[Any]):
    __slots__ = ("serial",)

    serial: int

    def __hash__(self) -> int:
        return self.serial


class SerialTask(asyncio.Task[Any]):
    def __init__(self, serial: int, coro: Coroutine[Any, Any, Any], **options: Any) -> None:
        self._serial = serial
        super().__init__(coro, **options)

    def __hash__(self) -> int:
        return self._serial

    def cancel(self, msg: object = None) -> bool:
        cancel = super().cancel
        caller = sys._getframe().f_back
        # Anyio comes to a task by way of sets of cancel scopes, whose hashes aren't ours to give.
        if caller is not None and package(caller) == "anyio":
            return self._keeper().cancel_in_order(self._serial, lambda: cancel(msg))
        return cancel(msg)

    def _keeper(self) -> Keeper:
        keeper: Any = self.get_loop()
        return keeper  # type: ignore[no-any-return]


class Tasks(asyncio.AbstractEventLoop):
    """The part of a loop that makes tasks and futures, and knows which tasks are alive."""

    def __init__(self, director: Director) -> None:
        self._hashes = itertools.count()
        self._numbers = itertools.count(1)
        self._tasks: dict[int, tuple[asyncio.Task[Any], int]] = {}  # By id, with their numbers.
        self._factory: Any = None

    def next_number(self) -> int:
        return next(self._numbers)

    def next_serial(self) -> int:
        return next(self._hashes)

    def retire(self, task: asyncio.Task[Any]) -> None:
        """The task has taken its last turn."""
        self._tasks.pop(id(task), None)

    def tasks(self) -> list[asyncio.Task[Any]]:
        for key in [key for key, (task, _) in self._tasks.items() if task.done()]:
            del self._tasks[key]
        return [task for task, _ in self._tasks.values()]

    def number(self, turn: object = None) -> int:
        task = asyncio.current_task(self) if turn is None else task_of(turn)
        if task is None or task.done():
            return 0
        if id(task) not in self._tasks:
            self._tasks[id(task)] = task, next(self._numbers)
        return self._tasks[id(task)][1]

    def coroutine(self, turn: object) -> Any:
        task = task_of(turn)
        return None if task is None else task.get_coro()

    def create_future(self) -> asyncio.Future[Any]:
        future = SerialFuture(loop=self)
        future.serial = next(self._hashes)
        return future

    def create_task(self, coro: Any, *, name: object = None, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any]
        options = {key: value for key, value in options.items() if value is not None}
        if self._factory is None:
            task = SerialTask(next(self._hashes), coro, loop=self, **options)
        else:
            task = self._factory(self, coro, **options)
        if name is not None:
            task.set_name(name)
        self.number(task)
        return task

    def get_task_factory(self) -> Any:
        return self._factory

    def set_task_factory(self, factory: object) -> None:
        self._factory = factory


def task_of(turn: object) -> asyncio.Task[Any] | None:
    """A task's steps and wake-ups are its own methods."""
    owner = getattr(turn._callback, "__self__", None) if isinstance(turn, asyncio.Handle) else turn
    return owner if isinstance(owner, asyncio.Task) else None
