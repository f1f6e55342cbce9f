"""What `iterate` and `map` share: a block that keeps some tasks ahead of an `async for`."""

from collections import deque
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from millstream.base.errors import UsageError
from millstream.base.sites import Site
from millstream.streams.core import BaseStream
from millstream.streams.engine.core import Owner, current_owner
from millstream.streams.loop.interrupts import uninterrupted
from millstream.streams.scope import Scope
from millstream.streams.task import Task
from millstream.streams.wait import until

T = TypeVar("T")

UNREAD = "its `async with` block was left before its result was read"


class Left(Exception):
    """Why a block's remaining tasks are cancelled."""


class Results(Generic[T]):
    """Use it as `async with ... as results: async for result in results:`.

    Its tasks are in a scope of its own, so that a failure waits for the `async for` to come to it.
    """

    def __init__(self, stream: BaseStream, ahead: int, site: Site) -> None:
        self._stream = stream
        self._bridge = stream.context.engine.bridge
        self._ahead = ahead
        self._site = site
        self._scope = Scope(UNREAD)
        self._entered = False
        self._due: deque[Task] = deque()  # In the order that they are to be delivered.

    async def __aenter__(self) -> Self:
        if self._entered:
            raise UsageError("This block can be entered only once. Make another.")
        self._stream.context.engine.check_open()
        self._entered = True
        self._scope.open()
        try:
            self._start()
        except BaseException as error:
            await self._scope.leave(error)
            raise
        return self

    @uninterrupted
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._due.clear()
        await self._scope.leave(Left() if error is None else error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        raise NotImplementedError

    def _start(self) -> None:
        raise NotImplementedError

    def _check_inside(self) -> None:
        if not self._scope.id:
            raise UsageError(
                "These results can be read only inside their block, as in "
                "`async with stream.map(...) as results: async for result in results:`."
            )

    def _owned(self, submit: Callable[..., Task], *args: Any) -> Task:
        """The scope owns this task, but not those that the task submits in its copy of the context.

        An owner that is not open stands for its parent, which is the scope just for now.
        """
        deputy, outer = Owner(), current_owner.get()
        deputy.parent = self._scope
        token = current_owner.set(deputy)
        try:
            return submit(*args)
        finally:
            current_owner.reset(token)
            deputy.parent = outer

    async def _take(self) -> Task:
        """The first task that is due, once it is over. It stays due if this is cancelled."""
        task = self._due.popleft()
        try:
            await until(task.node, True)
        except BaseException:
            self._due.appendleft(task)
            raise
        return task


def pop_result(taken: list[Task]) -> Any:
    """No frame has a name for the task, or its error's traceback would lead back to the error."""
    node = taken[0].node
    try:
        return taken.pop().result()
    except StopAsyncIteration as error:  # It would pass for the end of the results.
        raise RuntimeError(f"{node} raised StopAsyncIteration.") from error


def is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")
