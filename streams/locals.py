"""State that is set up once on each thread that runs tasks, and torn down on that thread."""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

from millstream.streams.bridge import logger


class WorkerLocals(threading.local):
    def __init__(self) -> None:
        self._entered: dict[Hashable, tuple[AbstractContextManager[Any], Any]] = {}

    def get(self, set_up: Callable[[], AbstractContextManager[Any]]) -> Any:
        """What `set_up()` yields, entered on this thread's first call."""
        if set_up not in self._entered:
            manager = set_up()
            self._entered[set_up] = manager, manager.__enter__()
        return self._entered[set_up][1]

    def close(self) -> None:
        """Tear down all of this thread's, latest first."""
        while self._entered:
            set_up, (manager, _) = self._entered.popitem()
            try:
                manager.__exit__(None, None, None)
            except Exception:
                logger.exception("The tear-down of %r failed.", set_up)
