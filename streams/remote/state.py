"""What a worker process keeps from one call to the next."""

import contextvars
import sys
from types import ModuleType
from typing import Any


class State:
    def __init__(self, main: ModuleType, *, has_threads: bool = True) -> None:
        self.main = main  # It holds the script's globals.
        self.has_threads = has_threads
        # The script's functions and classes as they were sent, whatever a call has assigned since.
        self.definitions: dict[str, object] = {}
        self.parts: dict[str, Any] = {}  # The objects that globals may share: see `namespace`.
        self.has_arrays_apart = False
        self.iterators: dict[int, Any] = {}  # Those that are open, by their keys.
        # Each call has a copy. As on a thread, what the call sets in that ends with it.
        self.context = contextvars.Context()


current = State(sys.modules["__main__"])
"""A simulated worker puts its own here while it makes a call."""
