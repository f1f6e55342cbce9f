"""Events and tasks: the handles that a program holds."""

import contextvars
import inspect
from collections.abc import Callable, Generator
from threading import get_ident
from typing import Any, Self

from millstream.base.errors import DTypeError, InvalidStateError
from millstream.streams.failure import Failure
from millstream.streams.node import Node
from millstream.streams.waiting import observe, until, watch
from millstream.streams.work import Work


class Event:
    """A fixed point in a stream's order. It carries no failure."""

    __slots__ = ("__weakref__", "_node")

    def __init__(self, node: Node) -> None:
        self._node = node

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
        node = self._node
        context = contextvars.copy_context()

        def call() -> None:
            observe(node)
            try:
                context.run(fn, self)
            except BaseException as error:
                node.lane.core.report(Failure.of(error, node, "a callback of"), node)

        watch(node, call, or_dropped=True)
        node.lane.core.adopt_callback(node)

    def elapsed_time(self, end: "Event") -> float:
        """The milliseconds from this event to `end`. Both must be done."""
        if not isinstance(end, Event):
            raise DTypeError(f"elapsed_time() takes an event from stream.record(), not {end!r}.")
        if not (self.done() and end.done()) or self._node.ended is None or end._node.ended is None:
            raise InvalidStateError("Both events must be done. Await them before elapsed_time().")
        return (end._node.ended - self._node.ended) / 1e6

    def _check_thread(self) -> None:
        core = self._node.lane.core
        if core.thread != get_ident():
            core.check_thread()

    def __repr__(self) -> str:
        state = "done" if self._node.done else "pending"
        return f"<Event on stream {self._node.track.name!r}, {state}>"


class Task(Event):
    """Submitted work. Await it for its result. As an event, it is the point just after itself."""

    __slots__ = ("_work", "out")

    def __init__(self, node: Node, work: Work, out: Any = None) -> None:
        self._node = node
        self._work = work
        self.out = out
        """A kernel's output buffer, or a tuple of them, usable at once. None for a function."""

    def __await__(self) -> Generator[Any, None, Any]:
        self._check_thread()
        node = self._node
        hook = node.lane.core.error_hook
        node.awaited += 1
        if hook is not None:
            hook.awaited[node] = None
        try:
            yield from until(node, or_dropped=True).__await__()
        finally:
            node.awaited -= 1
            if hook is not None and not node.awaited:
                del hook.awaited[node]
        return self._outcome()

    def result(self) -> Any:
        """What `await` would give. The task must be done."""
        self._require_done()
        return self._outcome()

    def exception(self) -> BaseException | None:
        """Its error, which this settles, or None. Raises `TaskCancelled` if it was cancelled."""
        self._require_done()
        failure = self._work.failure
        if failure is not None and failure.excused:
            raise failure.retrieve()
        return None if failure is None else failure.retrieve()

    def cancel(self) -> bool:
        """Drop the task if it hasn't started, or cancel its async function, and return True.

        Otherwise return False. A function that is running then sees `ms.cancel_requested()`.
        """
        self._check_thread()
        return not self._node.dropped and self._node.lane.core.cancel(self._node)

    def cancelled(self) -> bool:
        """Whether it was cancelled, or skipped because a task that it needed was."""
        failure = self._work.failure if self._node.done or self._node.dropped else None
        return failure is not None and failure.excused is not None and self.done()

    def _require_done(self) -> None:
        if not self.done():
            raise InvalidStateError(f"{self._node} is not done. Await it first.")

    def _outcome(self) -> Any:
        if self._work.failure is not None:
            raise self._work.failure.retrieve()
        return self._work.result if self.out is None else self.out

    def __repr__(self) -> str:
        return f"<Task {self._node}, {'cancelled' if self._node.dropped else self._node.state}>"
