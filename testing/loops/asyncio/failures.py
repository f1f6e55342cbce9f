"""Errors that no task of an explored asyncio program ever sees."""

import asyncio
import contextlib
import sys
import weakref
from typing import Any

from millstream.base.log import logger
from millstream.testing.loops.asyncio.tasks import TASKS
from millstream.testing.places import whereabouts
from millstream.testing.takeovers import Patch, Takeover

_NEVER_RETRIEVED = "exception was never retrieved"
_DESTROYED = "Task was destroyed but it is pending!"
_GATHERING = vars(asyncio.tasks)["_GatheringFuture"]


class Failures(asyncio.AbstractEventLoop):
    """The part of a loop that hears of errors which have nowhere else to go."""

    def __init__(self) -> None:
        # By id. With each is the id of the traceback that its error had when it was watched.
        self._watched: dict[int, tuple[weakref.ref[asyncio.Future[Any]], int]] = {}
        self._handler: Any = None

    def watch(self, future: Any) -> None:
        """It is a task, or carries the outcome of one. Somebody should come for any error in it."""
        if future._log_traceback or not future.done():
            future._millstream_watched = True
            key, traceback = id(future), getattr(future._exception, "__traceback__", None)
            held = weakref.ref(future, lambda _: self._watched.pop(key, None))
            self._watched[key] = held, id(traceback)

    def watching_gathers(self) -> contextlib.AbstractContextManager[None]:
        return _takeover.by(self)

    def report_lost_failures(self) -> None:
        """The program is over. A future's finalizer would tell, but only once nothing holds it."""
        for held, _ in list(self._watched.values()):
            if (future := held()) is not None and future._log_traceback:
                message = f"{type(future).__name__} {_NEVER_RETRIEVED}"
                error = future.exception()
                self.call_exception_handler(
                    {"message": message, "exception": error, "future": future}
                )

    def _is_lost(self, error: BaseException, context: dict[str, Any]) -> bool:
        message = str(context.get("message"))
        if isinstance(error, asyncio.CancelledError):
            # In some releases of Python, `start_server` trips over a cancelled handler.
            return not (message.endswith(_NEVER_RETRIEVED) or "StreamReaderProtocol" in message)
        if message.endswith(_NEVER_RETRIEVED):
            # Libraries commonly leave an error in a bare future, for waiters that there may not be.
            future = context.get("future")
            return isinstance(future, TASKS) or hasattr(future, "_millstream_watched")
        # Being raised gives an error another traceback: has anyone but its reporter had it since?
        origins = [
            traceback
            for held, traceback in list(self._watched.values())
            if isinstance(task := held(), TASKS) and task._exception is error
        ]
        return error is sys.exception() or not origins or id(error.__traceback__) in origins

    # Asyncio's interface.

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if self._handler is None or self.is_closed():
            self.default_exception_handler(context)
            return
        culprit: Any = context.get("task") or context.get("future") or context.get("handle")
        try:
            if hasattr(culprit, "get_context"):  # Since Python 3.12.
                culprit.get_context().run(self._handler, self, context)
            else:
                self._handler(self, context)
        except Exception as error:
            self.default_exception_handler({"message": "A handler failed", "exception": error})

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        if self.is_closed():
            return
        message, error = context.get("message"), context.get("exception")
        if message == _DESTROYED:
            error = _destroyed(context["task"])
        if error is not None and self._is_lost(error, context):
            logger.error("%s", message, exc_info=error)
        else:
            logger.warning("%s: %r", message, error)

    def get_exception_handler(self) -> Any:
        return self._handler

    def set_exception_handler(self, handler: object) -> None:
        if not (handler is None or callable(handler)):
            raise TypeError(f"A callable object or None is expected, got {handler!r}")
        self._handler = handler


def _destroyed(task: asyncio.Task[Any]) -> RuntimeError:
    coroutine = task.get_coro()
    place = whereabouts(coroutine)  # None if the collector has closed it already.
    name = getattr(coroutine, "__qualname__", "A task")
    return RuntimeError(
        f"{name}() was collected as garbage while it waited, since nothing held its task.\n"
        + (f"  {place}\n" if place else "")
        + "Keep what create_task() returns until it is done, or use a TaskGroup."
    )


def _fail_gather(future: asyncio.Future[Any], error: BaseException) -> None:
    """The loop makes no `gather`'s future, and so would not otherwise know of it."""
    asyncio.Future.set_exception(future, error)
    if isinstance(loop := future.get_loop(), Failures):
        loop.watch(future)


_takeover = Takeover[Failures](Patch(_GATHERING, "set_exception", lambda _: _fail_gather))
