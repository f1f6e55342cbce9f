"""A thread with one job, which starts when it is first needed."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeAlias, TypeVar

from millstream.base import threads

T = TypeVar("T")

Life: TypeAlias = Callable[[Callable[[], None]], None]
"""Calls a thread's main loop, with whatever the thread needs before and after."""


class OwnThread:
    """Once it is closed, or while the system allows no more threads, callers do the job themselves.

    It is a daemon, so that a device left open can't keep the interpreter from exiting.
    """

    def __init__(self, name: str, life: Life) -> None:
        self._name = name
        self._life = life
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()  # For the rest.
        self._thread: threading.Thread | None = None
        self._closed = False

    def post(self, call: Callable[[], None]) -> None:
        with self._lock:
            if not self._closed and (self._thread is not None or self._start()):
                self._calls.put(call)
                return
        call()

    def call(self, function: Callable[[], T]) -> T:
        """Block until the thread has called `function`."""
        future = Future[T]()

        def answer() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self.post(answer)
        return future.result()

    def close(self, *, wait: bool) -> None:
        with self._lock:
            self._closed = True
            self._calls.put(None)
        if wait and self._thread is not None:
            self._thread.join()

    def _start(self) -> bool:
        thread = threading.Thread(None, self._life, self._name, (self._serve,), daemon=True)
        try:
            threads.start(thread)
        except RuntimeError:
            return False
        self._thread = thread
        return True

    def _serve(self) -> None:
        for call in iter(self._calls.get, None):
            call()
            del call
