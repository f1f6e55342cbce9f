"""Events and tasks: the handles that a program holds."""

import asyncio
import contextvars
import inspect
import typing
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Self, cast

from millstream.base.errors import DTypeError, InvalidStateError
from millstream.base.surface import Public
from millstream.streams.engine.core import Node, Outcome, Wait
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import NOT_YET
from millstream.streams.wait import until

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", covariant=True, default=Any)
    _Future = asyncio.Future  # A task has what `asyncio.wait` asks of one.
else:
    T = typing.TypeVar("T", covariant=True)
    _Future = typing.Generic


class Event(Outcome, metaclass=Public):
    """A fixed point in a stream's order. It carries no failure."""

    __slots__ = ()

    def __init__(self, node: Node | None = None) -> None:
        if node is None:
            raise DTypeError("Get an event from stream.record(), and a task from stream.submit().")
        super().__init__(node)

    def __await__(self) -> Generator[Any, None, Any]:
        self._check_thread()
        return until(self.node).__await__()

    def done(self) -> bool:
        self._check_thread()
        node = self.node
        engine = node.engine
        if engine.witnesses:
            engine.asked(node)
        over = node.is_over(True)
        if over:
            engine.see(node)
        return over

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Have `fn(self)` called once, on the loop's thread, soon after this is done."""
        self._check_thread()
        if not callable(fn):
            raise DTypeError(f"A callback must be callable, unlike {fn!r}.")
        if inspect.iscoroutinefunction(fn):
            raise DTypeError(
                f"A callback can't be async, as {fn!r} is. Use stream.submit(function, task)."
            )
        node, engine = self.node, self.node.engine
        pending = [(contextvars.copy_context(), self)]

        def call() -> None:
            node.engine.see(node)
            try:
                if pending:
                    # With no names for these, a traceback through this frame doesn't hold the task.
                    pending[0][0].run(fn, pending.pop()[1])
            except BaseException as error:
                engine.report(Failure.of(error, node, "a callback of"), node)

        call.fn = fn  # type: ignore[attr-defined]
        node.watch(call, True)
        node.owner.adopt_callback(node)
        for witness in engine.witnesses:
            witness.hooked()

    def remove_done_callback(self, fn: Callable[[Self], object]) -> int:
        """Take back `add_done_callback(fn)`. Returns how many calls that saves."""
        self._check_thread()
        calls = [each for each in self.node.callbacks or () if getattr(each, "fn", None) == fn]
        for call in calls:
            self.node.unwatch(call)
        return len(calls)

    def elapsed_time(self, end: "Event") -> float:
        """The milliseconds from this event to `end`. Both must be done."""
        if not isinstance(end, Event):
            raise DTypeError(f"elapsed_time() takes an event from stream.record(), not {end!r}.")
        if not (self.done() and end.done()) or NOT_YET in (self.node.ended, end.node.ended):
            raise InvalidStateError("Both events must be done. Await them before elapsed_time().")
        return (end.node.ended - self.node.ended) / 1e6

    def __copy__(self) -> Self:
        return self

    def _check_thread(self) -> None:
        self.node.engine.check_thread()

    def __repr__(self) -> str:
        self.node.engine.asked(self.node)
        state = "done" if self.node.done else "pending"
        return f"<Event on stream {self.node.track.name!r}, {state}>"


class Task(Event, _Future[T]):  # type: ignore[misc, type-var]
    """Submitted work. Await it for its result. As an event, it is the point just after itself."""

    __slots__ = ()

    out = Outcome.out
    """A kernel's output buffer, or a tuple of them, usable at once. None for a function."""

    def __await__(self) -> Generator[Any, None, T]:
        with Wait(self.node, True, True) as over:
            yield from over.__await__()
        try:
            result: T = self.take()
            return result
        finally:
            del self  # A traceback would hold this frame, and the task holds the exception.

    def result(self) -> T:
        """What `await` would give. The task must be done."""
        self._require_done()
        try:
            return cast(T, self.take())
        finally:
            del self

    def exception(self) -> BaseException | None:
        """Its error, which this settles, or None. Raises `TaskCancelled` if it was cancelled."""
        if self.cancelled():
            self.result()
        self._require_done()
        failure = self.outcome.failure
        return None if failure is None else failure.retrieve()

    def cancel(self) -> bool:  # type: ignore[override]
        """Drop the task if it hasn't started, or cancel its async function, and return True.

        Otherwise return False. A function that is running then sees `ms.cancel_requested()`.
        """
        self._check_thread()
        self.node.engine.asked()
        return not self.node.dropped and self.node.engine.cancel(self.node)

    def cancelled(self) -> bool:
        """Whether it was cancelled, or skipped because a task that it needed was."""
        node = self.node
        if node.engine.witnesses:
            node.engine.asked(node)
        failure = self.outcome.failure if node.done or node.dropped else None
        return failure is not None and failure.excused is not None and self.done()

    def _require_done(self) -> None:
        if not self.done():
            raise InvalidStateError(f"{self.node} is not done. Await it first.")

    def __repr__(self) -> str:
        self.node.engine.asked()
        return f"<Task {self.node}, {'cancelled' if self.node.dropped else self.node.state.word}>"
