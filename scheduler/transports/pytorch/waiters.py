"""Threads for calls that block, since Gloo can't be asked whether a transfer is over."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeAlias

from millstream.base import threads

_Call: TypeAlias = tuple[Callable[[], object], Future[object]]


class Waiters:
    """As many threads as there are calls at once.

    A call may never return if a peer has died. `ThreadPoolExecutor` would then keep the process
    from exiting, and the launcher from ending the job.
    """

    def __init__(self, on_done: Callable[[], None]) -> None:
        self._on_done = on_done
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._lock = threading.Lock()  # For the rest.
        self._threads: list[threading.Thread] = []
        self.unfinished = 0

    def start(self, call: Callable[[], object]) -> Future[object]:
        with self._lock:
            if self.unfinished == len(self._threads):
                thread = threading.Thread(target=self._serve, name="millstream-waiter", daemon=True)
                threads.start(thread)
                self._threads.append(thread)
            self.unfinished += 1
        future: Future[object] = Future()
        self._calls.put((call, future))
        return future

    def close(self) -> bool:
        """Returns whether all the threads have ended. If a call is stuck, they are left."""
        for _ in self._threads:
            self._calls.put(None)
        if self.unfinished:
            return False
        for thread in self._threads:
            thread.join()
        return True

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            del call, future
            with self._lock:
                self.unfinished -= 1
            self._on_done()
