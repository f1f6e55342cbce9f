"""Events and tasks: the handles that a program holds."""

import asyncio
import contextvars
import inspect
import typing
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Self

from millstream.base.errors import DTypeError, InvalidStateError
from millstream.streams.checks.races import observe
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.node import NOT_YET
from millstream.streams.handle import Handle
from millstream.streams.tracer import state_word
from millstream.streams.waiter import Waiter
from millstream.streams.waiting import until

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", covariant=True, default=Any)
    _Future = asyncio.Future  # A task has what `asyncio.wait` asks of one.
else:
    T = typing.TypeVar("T", covariant=True)
    _Future = typing.Generic


class Event(Handle):
    """A fixed point in a stream's order. It carries no failure."""

    __slots__ = ()

    def __await__(self) -> Generator[Any, None, Any]:
        self._check_thread()
        return until(self._node).__await__()

    def done(self) -> bool:
        self._check_thread()
        over = self._node.done or self._node.dropped
        if over:
            observe(self._node)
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
        node, engine = self._node, self._node.lane.engine
        pending = [(contextvars.copy_context(), self)]

        def call() -> None:
            observe(node)
            try:
                if pending:
                    # With no names for these, a traceback through this frame doesn't hold the task.
                    pending[0][0].run(fn, pending.pop()[1])
            except BaseException as error:
                engine.report(Failure.of(error, node, "a callback of"), node)

        call.fn = fn  # type: ignore[attr-defined]
        node.watch(call, True)
        node.owner.adopt_callback(node)

    def remove_done_callback(self, fn: Callable[[Self], object]) -> int:
        """Take back `add_done_callback(fn)`. Returns how many calls that saves."""
        self._check_thread()
        calls = [each for each in self._node.callbacks or () if getattr(each, "fn", None) == fn]
        for call in calls:
            self._node.unwatch(call)
        return len(calls)

    def elapsed_time(self, end: "Event") -> float:
        """The milliseconds from this event to `end`. Both must be done."""
        if not isinstance(end, Event):
            raise DTypeError(f"elapsed_time() takes an event from stream.record(), not {end!r}.")
        if not (self.done() and end.done()) or NOT_YET in (self._node.ended, end._node.ended):
            raise InvalidStateError("Both events must be done. Await them before elapsed_time().")
        return (end._node.ended - self._node.ended) / 1e6

    def __copy__(self) -> Self:
        return self

    def _check_thread(self) -> None:
        self._node.lane.engine.check_thread()

    def __repr__(self) -> str:
        state = "done" if self._node.done else "pending"
        return f"<Event on stream {self._node.track.name!r}, {state}>"


class Task(Event, _Future[T]):  # type: ignore[misc, type-var]
    """Submitted work. Await it for its result. As an event, it is the point just after itself."""

    __slots__ = ()

    @property
    def out(self) -> Any:
        """A kernel's output buffer, or a tuple of them, usable at once. None for a function."""
        return self._out

    def __await__(self) -> Generator[Any, None, T]:
        self._check_thread()
        waiter = Waiter(self._node, True, True)
        try:
            if (sleep := waiter.begin()) is not None:
                yield from sleep.__await__()
            waiter.catch_up()
        finally:
            waiter.end()
        if self._outcome.failure is None:
            return self._outcome.result if self._out is None else self._out  # type: ignore[no-any-return]
        try:
            raise self._outcome.failure.retrieve()
        finally:
            del self  # The traceback holds this frame, and the task holds the exception.

    def result(self) -> T:
        """What `await` would give. The task must be done."""
        self._require_done()
        if self._outcome.failure is None:
            return self._outcome.result if self._out is None else self._out  # type: ignore[no-any-return]
        try:
            raise self._outcome.failure.retrieve()
        finally:
            del self

    def exception(self) -> BaseException | None:
        """Its error, which this settles, or None. Raises `TaskCancelled` if it was cancelled."""
        if self.cancelled():
            self.result()
        self._require_done()
        failure = self._outcome.failure
        return None if failure is None else failure.retrieve()

    def cancel(self) -> bool:  # type: ignore[override]
        """Drop the task if it hasn't started, or cancel its async function, and return True.

        Otherwise return False. A function that is running then sees `ms.cancel_requested()`.
        """
        self._check_thread()
        return not self._node.dropped and self._node.lane.engine.cancel(self._node)

    def cancelled(self) -> bool:
        """Whether it was cancelled, or skipped because a task that it needed was."""
        failure = self._outcome.failure if self._node.done or self._node.dropped else None
        return failure is not None and failure.excused is not None and self.done()

    def _require_done(self) -> None:
        if not self.done():
            raise InvalidStateError(f"{self._node} is not done. Await it first.")

    def _reporter(self) -> Callable[[BaseException], bool]:
        node = self._node
        return lambda error: node.lane.engine.root.report_unread(error, node)

    def __repr__(self) -> str:
        return (
            f"<Task {self._node}, {'cancelled' if self._node.dropped else state_word(self._node)}>"
        )
