"""Submitting from other threads, through `concurrent.futures`."""

import concurrent.futures
import contextlib
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from threading import get_ident
from typing import Any

from millstream.base.errors import ClosedError, DeadlockError
from millstream.streams.bridge import logger
from millstream.streams.core import Core
from millstream.streams.failure import Failure
from millstream.streams.node import Node
from millstream.streams.task import Task


class Future(concurrent.futures.Future[Any]):
    """Pending until its task ends, so that it can be cancelled until then.

    If it is dropped with its failure unread, that goes to `on_error`, or else to the log.
    """

    def __init__(self, core: Core) -> None:
        super().__init__()
        self._core = core
        self._unread: tuple[BaseException, Node | None] | None = None

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None and get_ident() == self._core.home and not self.done():
            raise DeadlockError(
                "Waiting for this future would block the event loop that has to complete it. "
                "On the loop's thread, use `await stream.submit(...)`."
            )
        error = super().exception(timeout)
        self._unread = None
        return error

    def _fail(self, error: BaseException, node: Node | None) -> None:
        self._unread = error, node
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)

    def __del__(self) -> None:
        if self._unread is not None:
            core, (error, node) = self._core, self._unread
            if core.error_hook is not None and node is not None and core.thread is not None:
                core.bridge.post(core.error_hook.report, Failure(error), node)
            else:
                logger.error("submit_threadsafe() failed, and nobody asked.", exc_info=error)


def submit(core: Core, submit_on_loop: Callable[[], Task]) -> concurrent.futures.Future[Any]:
    if os.getpid() != core.pid:
        core.check_thread()
    future = Future(core)
    core.promised.add(future)
    # After the promise: closing sets this and then breaks the promises, so one sees the other.
    if core.thread is None:
        core.promised.discard(future)
        raise _closed(core)
    future.add_done_callback(_on_done)
    core.bridge.post(contextvars.copy_context().run, _start, future, submit_on_loop)
    return future


def break_promises(core: Core) -> None:
    """Leave no thread waiting for a device that has closed."""
    for future in list(core.promised):
        with contextlib.suppress(InvalidStateError):
            future.set_exception(_closed(core))


def _closed(core: Core) -> ClosedError:
    return ClosedError(
        core.why_closed or "The device is closed. Stop the submitting threads before it closes."
    )


def _on_done(future: Any) -> None:
    future._core.promised.discard(future)
    if future.cancelled():
        future.set_running_or_notify_cancel()  # Only then does `concurrent.futures.wait` see it.


def _start(future: Future, submit_on_loop: Callable[[], Task]) -> None:
    if future.done():
        return
    try:
        task = submit_on_loop()
    except Exception as error:
        future._fail(error, None)
        return
    bridge = future._core.bridge

    def pass_cancellation_on(ended: concurrent.futures.Future[Any]) -> None:
        if ended.cancelled():
            bridge.post(task.cancel)

    task.add_done_callback(lambda task: _finish(future, task))
    future.add_done_callback(pass_cancellation_on)


def _finish(future: Future, task: Task) -> None:
    if future.done():
        return  # Nobody will see the outcome, so a failure stays with its scope.
    if task.cancelled():
        future.cancel()
    elif (error := task.exception()) is not None:
        future._fail(error, task._node)
    else:
        with contextlib.suppress(InvalidStateError):  # Its thread has just cancelled it.
            future.set_result(task.result())
