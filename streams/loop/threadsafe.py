"""Submitting from other threads, through `concurrent.futures`."""

import concurrent.futures
import contextlib
import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from concurrent.futures._base import FINISHED, PENDING
from threading import get_ident
from typing import Any, Protocol, Self

from millstream.base.errors import ClosedError, DeadlockError
from millstream.base.log import log_error
from millstream.streams.loop.bridge import Bridge


class Submitted(Protocol):
    """A task, as far as a future needs one."""

    @property
    def node(self) -> Any: ...
    @property
    def outcome(self) -> Any: ...
    def add_done_callback(self, fn: Callable[[Self], object]) -> None: ...
    def cancel(self) -> bool: ...
    def take(self) -> Any: ...


class _Unread:
    """A future's failure, which is reported if this goes with the future while it still has it."""

    def __init__(
        self, error: BaseException, report: Callable[[BaseException], bool] | None
    ) -> None:
        self.error: BaseException | None = error
        self._report = report

    def __del__(self) -> None:
        error = self.error
        if error is not None and not (self._report is not None and self._report(error)):
            log_error("The call behind a future failed, and nobody asked.", error=error)


class TaskFuture(concurrent.futures.Future[Any]):
    """Pending until its task ends, so that it can be cancelled until then.

    If it is dropped with its failure unread, that goes to `on_error`, or else to the log.
    """

    # Whoever makes one sets these two. `guard` raises if a thread's wait for it could never end.
    loop_thread: int
    guard: Callable[["TaskFuture"], None]

    report: Callable[[BaseException], bool] | None = None
    started = False
    node: Any = None  # Its task's, once that has been submitted.
    _unread: _Unread | None = None

    def result(self, timeout: float | None = None) -> Any:
        # This needs no lock, since the base stores an outcome before it changes its state.
        if self._state == FINISHED and self._exception is None:
            return self._result
        try:
            if (error := self.exception(timeout)) is not None:
                raise error  # The base would ask for its truth.
            return self._result
        finally:
            self = error = None  # type: ignore[assignment]  # The traceback holds this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None and not self.done():
            if get_ident() == self.loop_thread:
                raise DeadlockError(
                    "Waiting for this future would block the event loop that has to complete it. "
                    "On the loop's thread, use `await stream.submit(...)`."
                )
            self.guard(self)
        error = super().exception(timeout)
        if self._unread is not None:
            self._unread.error = None
        return error

    def conclude(self, task: Submitted) -> None:
        """Its task is over. If it has been cancelled meanwhile, a failure stays with the scope."""
        if self._state != PENDING:
            return
        if (failure := task.outcome.failure) is None:
            try:
                self.set_result(task.take())
            except InvalidStateError:  # Its thread has just cancelled it.
                return
        elif failure.excused is not None:
            self.cancel()
        else:
            self.fail(failure.retrieve())

    def fail(self, error: BaseException) -> None:
        self._unread = _Unread(error, self.report)
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)


class Entrance:
    """Where other threads' calls come in to one device. Made on the loop's thread.

    `guard` is called before a thread waits for a future, and raises if that could never end.
    """

    def __init__(self, bridge: Bridge, guard: Callable[[TaskFuture], None]) -> None:
        self._bridge = bridge
        self._guard = guard
        self._loop_thread = get_ident()
        self._pending: set[TaskFuture] = set()
        self._admits: Callable[[], bool] | None = None
        self._why_closed = "The device is closed. Stop the submitting threads before it closes."

    def submit(self, submit_on_loop: Callable[[], Submitted]) -> TaskFuture:
        future = TaskFuture()
        future.loop_thread, future.guard = self._loop_thread, self._guard
        self._pending.add(future)
        # Only now: `close` sets this and then looks at the futures, so one sees the other.
        if self._admits is not None and not self._admits():
            self._pending.discard(future)
            raise ClosedError(self._why_closed)
        future.add_done_callback(self._forget)
        self._bridge.post(self._start, future, contextvars.copy_context(), submit_on_loop)
        return future

    def restrict(self, admits: Callable[[], bool]) -> None:
        """From now on, take a call only if `admits()`."""
        self._admits = admits

    def close(self, reason: str | None) -> None:
        """Leave no thread waiting for a device that has closed."""
        self._why_closed = reason or self._why_closed
        self._admits = lambda: False
        for future in self._pending.copy():
            with contextlib.suppress(InvalidStateError):
                future.set_exception(ClosedError(self._why_closed))

    def _forget(self, future: Any) -> None:
        self._pending.discard(future)
        future.node = None
        if future.cancelled():
            future.set_running_or_notify_cancel()  # Only then does `futures.wait` see it.

    def _start(
        self, future: TaskFuture, context: contextvars.Context, submit: Callable[[], Submitted]
    ) -> None:
        if future.done():
            return
        if future.started:
            future.fail(KeyboardInterrupt("The loop was interrupted as it submitted this."))
            return
        future.started = True
        try:
            task = context.run(submit)
        except Exception as error:
            future.fail(error)
            del future  # The traceback holds this frame.
            return
        future.node = node = task.node
        future.report = lambda error: node.engine.root.report_unread(error, node)
        context.run(task.add_done_callback, future.conclude)
        future.add_done_callback(functools.partial(self._pass_cancellation_on, [task]))

    def _pass_cancellation_on(self, held: list[Submitted], future: Any) -> None:
        task = held.pop()  # A future keeps its callbacks, and the task would keep the error.
        if future.cancelled():
            self._bridge.post(task.cancel)
