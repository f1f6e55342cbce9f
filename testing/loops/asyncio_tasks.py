"""Asyncio's tasks and futures, made to act alike in every run.

Asyncio and anyio keep tasks in sets, which they go through to cancel or to start waiting. By
default that order follows from addresses in memory, and no schedule could replay it.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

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
