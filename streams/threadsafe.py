"""Submitting from other threads, through `concurrent.futures`."""

import contextlib
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from millstream.base.errors import ClosedError
from millstream.streams.core import Core
from millstream.streams.task import Task


def submit(core: Core, submit_on_loop: Callable[[], Task]) -> Future[Any]:
    """The future stays pending until the task ends, so that it can be cancelled until then."""
    if os.getpid() != core.pid:
        core.check_thread()
    future: Future[Any] = Future()
    core.promised.add(future)
    future.add_done_callback(core.promised.discard)
    # After the promise: closing sets this and then breaks the promises, so one sees the other.
    if core.thread is None:
        core.promised.discard(future)
        raise _closed()
    core.bridge.post(contextvars.copy_context().run, _start, core, future, submit_on_loop)
    return future


def break_promises(core: Core) -> None:
    """Leave no thread waiting for a device that has closed."""
    for future in list(core.promised):
        with contextlib.suppress(InvalidStateError):
            future.set_exception(_closed())


def _closed() -> ClosedError:
    return ClosedError("The device is closed. Stop the submitting threads before it closes.")


def _start(core: Core, future: Future[Any], submit_on_loop: Callable[[], Task]) -> None:
    if future.done():
        _acknowledge(future)
        return
    try:
        task = submit_on_loop()
    except BaseException as error:
        if future.set_running_or_notify_cancel():
            future.set_exception(error)
        return

    def pass_cancellation_on(_: Future[Any]) -> None:
        if future.cancelled():
            core.bridge.post(task.cancel)

    task.add_done_callback(lambda task: _finish(future, task))
    future.add_done_callback(pass_cancellation_on)


def _finish(future: Future[Any], task: Task) -> None:
    if task.cancelled():
        future.cancel()
    if future.done():
        _acknowledge(future)  # Nobody will see the outcome, so a failure stays with its scope.
    elif future.set_running_or_notify_cancel():
        try:
            future.set_result(task.result())
        except BaseException as error:
            future.set_exception(error)


def _acknowledge(future: Future[Any]) -> None:
    """`concurrent.futures.wait` counts a cancelled future as done only after this."""
    if future.cancelled():
        future.set_running_or_notify_cancel()
