"""`cancellable`: a child task that a schedule may cancel at any of its awaits."""

import asyncio
import inspect
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar, overload

import trio

from millstream.base.errors import DTypeError
from millstream.streams.loop.current import current_bridge
from millstream.testing.loops.trio_loop import TrioLoop
from millstream.testing.places import whereabouts
from millstream.testing.run.stage import Stage, stages

T = TypeVar("T")
D = TypeVar("D")

_AS_IT_BEGINS, _AS_IT_ENDS = 1, 2
_MOMENTS = {_AS_IT_BEGINS: "as it begins to wait", _AS_IT_ENDS: "as its wait ends"}


@overload
async def cancellable(coroutine: Awaitable[T]) -> T | None: ...
@overload
async def cancellable(coroutine: Awaitable[T], default: D) -> T | D: ...
async def cancellable(coroutine: Awaitable[Any], default: object = None) -> object:
    """Run a coroutine as a child task, and return its result, or `default` if it is cancelled.

    A schedule may cancel it once, at any of its awaits: as the wait begins, or when the result has
    come but is not yet taken. Outside `explore` and `replay`, this is a plain await.
    """
    __tracebackhide__ = True
    if not inspect.isawaitable(coroutine):
        raise DTypeError(f"Pass a coroutine, as in cancellable(fetch(url)), not {coroutine!r}.")
    stage = stages.get(current_bridge()) if stages else None
    if stage is None:
        return await coroutine
    kind = _TrioChild if isinstance(stage.loop, TrioLoop) else _AsyncioChild
    inner = coroutine if inspect.iscoroutine(coroutine) else _awaiting(coroutine)
    return await kind(stage, inner).run(default)


async def _awaiting(awaitable: Awaitable[T]) -> T:
    return await awaitable


class _Child(Coroutine[Any, Any, Any]):
    """Stands between a coroutine and its task, where it sees each wait begin."""

    def __init__(self, stage: Stage, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._stage = stage
        self._coroutine = coroutine
        self._doomed = False  # Whether the moment of its cancellation has been chosen.

    def send(self, value: object) -> object:
        __tracebackhide__ = True
        return self._waits(self._coroutine.send(value))

    def throw(self, *error: Any) -> object:
        __tracebackhide__ = True
        return self._waits(self._coroutine.throw(*error))

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        return self

    def __next__(self) -> object:
        __tracebackhide__ = True
        return self.send(None)

    def __getattr__(self, name: str) -> Any:
        """Whoever inspects the task finds the coroutine's name, frame and state."""
        return getattr(self._coroutine, name)

    def _waits(self, message: object) -> object:
        """The coroutine has yielded this to its loop. Returns it."""
        raise NotImplementedError

    def _choose(self, moments: int) -> int:
        """Which of the first so many moments of this wait is the one to cancel at, or else 0."""
        moment = 0 if self._doomed else self._stage.choose(moments + 1, self._describe, rare=True)
        self._doomed |= bool(moment)
        return moment

    def _describe(self, moment: int) -> str:
        place = whereabouts(self._coroutine)
        line = f"  {place}" if place else ""
        return f"cancel {self.__name__}() {_MOMENTS[moment]}{line}"


class _AsyncioChild(_Child):
    async def run(self, default: object) -> object:
        __tracebackhide__ = True
        parent = asyncio.current_task()
        assert parent is not None
        requests = parent.cancelling()
        try:
            return await asyncio.create_task(self)
        except asyncio.CancelledError:
            if not self._doomed or parent.cancelling() > requests:
                raise
            return default

    def _waits(self, message: object) -> object:
        # A bare yield is over as soon as it begins.
        if moment := self._choose(1 if message is None else 2):
            task: Any = asyncio.current_task()
            if moment == _AS_IT_BEGINS:
                task.cancel()
            else:
                task.get_loop().cancel_as_it_wakes(task)
        return message


class _TrioChild(_Child):
    """Trio lets a task keep a result that has come, and cancels it at its next checkpoint."""

    async def run(self, default: object) -> object:
        __tracebackhide__ = True
        self._scope = trio.CancelScope()
        self._result = default
        self._error: BaseException | None = None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._main, name=self.__qualname__)
        finally:
            if self._error is not None:
                raise self._error
        return self._result

    async def _main(self) -> None:
        __tracebackhide__ = True
        try:
            with self._scope:
                # Some calls look for a cancellation before they first yield.
                if self._choose(1):
                    self._scope.cancel()
                self._result = await self
        except BaseException as error:  # The nursery would wrap it in a group.
            self._error = error

    def send(self, value: object) -> object:
        __tracebackhide__ = True
        if self._doomed:
            self._scope.cancel()
        return super().send(value)

    def _waits(self, message: object) -> object:
        if self._choose(2 if hasattr(message, "abort_func") else 1) == _AS_IT_BEGINS:
            self._scope.cancel()
        return message
