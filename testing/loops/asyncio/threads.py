"""Calls that an explored asyncio loop hands to executors."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVarTuple

from millstream.testing.loops.asyncio.lockstep import Lockstep
from millstream.testing.loops.protocol import Director
from millstream.testing.places import calling_line

Ts = TypeVarTuple("Ts")


class Threads(asyncio.AbstractEventLoop):
    """The part of a loop that has to do with other threads."""

    def __init__(
        self, director: Director, next_number: Callable[[], int], rouse: Callable[[], None]
    ) -> None:
        self.lockstep = Lockstep(director, next_number, rouse)
        self._executor: Executor | None = None

    def run_in_executor(
        self, executor: Any, func: Callable[[*Ts], Any], *args: *Ts
    ) -> asyncio.Future[Any]:
        future = self.create_future()
        self.lockstep.call(
            self._executor if executor is None else executor,
            functools.partial(func, *args),
            calling_line(),
            lambda: not future.cancelled(),
            lambda result, error: self.call_soon(_deliver, future, result, error),
        )
        return future

    def set_default_executor(self, executor: Executor) -> None:
        self._executor = executor

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        pass


def _deliver(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    elif isinstance(error, StopIteration):  # A future refuses it.
        future.set_exception(RuntimeError(f"A call on a thread raised {error!r}."))
    else:
        future.set_exception(error)
