"""Signal handlers, as an explored asyncio loop has them."""

import asyncio
import contextvars
import functools
import inspect
import signal
import threading
from collections.abc import Callable
from typing import Any

from millstream.testing.loops.network.switchboard import refuse
from millstream.testing.loops.protocol import Director


class Signals:
    """The signals are real. As on asyncio's own loop, one round hears and the next handles."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        director: Director,
        arrive: Callable[[asyncio.Handle], object],
    ) -> None:
        self._loop, self._director, self._arrive = loop, director, arrive
        self._handlers: dict[int, Callable[[], object]] = {}
        self._before: dict[int, Any] = {}  # The process's handlers, from before the run.

    def add(self, number: int, callback: Callable[..., object], *args: object) -> None:
        if inspect.iscoroutine(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError("A signal's handler can't be a coroutine. Have it create a task.")
        if threading.current_thread() is not threading.main_thread():
            refuse(
                self._director,
                "Only the main thread can handle signals, and this run is on another.",
                "Start it from the main thread, outside any running loop.",
            )
        try:
            before = signal.signal(number, self._hear)
        except OSError:
            raise RuntimeError(f"Signal {number} can't be caught.") from None
        self._before.setdefault(number, before)
        context = contextvars.copy_context()
        self._handlers[number] = lambda: self._loop.call_soon(callback, *args, context=context)

    def remove(self, number: int) -> bool:
        if self._handlers.pop(number, None) is None:
            return False
        signal.signal(number, self._before.pop(number) or signal.SIG_DFL)
        return True

    def restore(self) -> None:
        for number in list(self._handlers):
            self.remove(number)

    def _hear(self, number: int, frame: object) -> None:
        """This may interrupt the director anywhere, so it only leaves a chore."""
        handle = asyncio.Handle(self._handlers.get(number, bool), (), self._loop)
        self._director.soon(functools.partial(self._arrive, handle))
