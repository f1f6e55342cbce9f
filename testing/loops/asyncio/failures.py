"""Errors that no task of an explored asyncio program ever sees."""

import asyncio
import weakref
from typing import Any

from millstream.base.log import logger


class Failures(asyncio.AbstractEventLoop):
    """The part of a loop that hears of errors which have nowhere else to go."""

    def __init__(self) -> None:
        self._failed: list[weakref.ref[asyncio.Task[Any]]] = []
        self._handler: Any = None

    def watch(self, task: asyncio.Task[Any]) -> None:
        """The task has ended. If it failed, somebody should come for its error."""
        if task._log_traceback:
            self._failed.append(weakref.ref(task))

    def report_lost_failures(self) -> None:
        """The program is over."""
        for held in self._failed:
            # Its finalizer would tell, but only once nothing holds it.
            if (failed := held()) is not None and failed._log_traceback:
                message = "Task exception was never retrieved"
                error = failed.exception()
                self.call_exception_handler({"message": message, "exception": error})

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if self._handler is None or self.is_closed():
            self.default_exception_handler(context)
            return
        try:
            self._handler(self, context)
        except Exception as error:
            self.default_exception_handler({"message": "A handler failed", "exception": error})

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        if self.is_closed():
            return
        error, future = context.get("exception"), context.get("future")
        # Libraries commonly leave an error in a bare future, for waiters that there may not be.
        if error is None or not (future is None or isinstance(future, asyncio.Task)):
            logger.warning("%s: %r", context.get("message"), error)
        else:
            logger.error("%s", context.get("message"), exc_info=error)

    def get_exception_handler(self) -> Any:
        return self._handler

    def set_exception_handler(self, handler: object) -> None:
        self._handler = handler
