"""The short lock that guards a device's state, with or without the GIL.

An ordinary lock can't serve, since Python runs code between any two instructions: a finalizer or a
signal handler may call back into the library, and Ctrl-C may raise. So:

- A thread knows whether it is inside one of these locks. Code that could have interrupted it asks
  `inside()`, and if so leaves its call with `later`, to be made when the thread lets go. That is
  why no thread waits for itself, and none holds two of them in order to change something.
- Taking the lock is one `dict.setdefault`, which is atomic in every build and also records the
  owner. After an exception, a thread can therefore take it "again" without knowing whether it
  still has it, mend what it was changing, and only then let go.
- A thread that finds it taken doesn't queue for it, but steps aside and tries again. A queued
  thread would be handed the lock while it still lacked the GIL, and two threads would then take
  turns at every task.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from millstream.base.log import logger

T = TypeVar("T")

_SPINS = 50  # Without the GIL, the holder is running too, and is done within this many tries.


class _Thread:
    __slots__ = ("holding", "inbox")

    def __init__(self) -> None:
        self.holding: Lock | None = None
        self.inbox: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()

    def empty_inbox(self) -> None:
        while self.inbox:
            function, args = self.inbox.popleft()
            try:
                function(*args)
            except Exception:
                logger.exception("A call from a finalizer or a signal handler failed.")


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


_local = _Local()


def inside() -> bool:
    """Whether this code has interrupted its own thread in the middle of a locked change."""
    thread: _Thread = _local.thread
    return thread.holding is not None


def later(function: Callable[..., object], *args: object) -> None:
    """Call `function` as soon as this thread is inside no lock, which may be now."""
    thread: _Thread = _local.thread
    if thread.holding is None:
        function(*args)
    else:
        thread.inbox.append((function, args))


class Lock:
    """`mend` makes the guarded state whole, if an exception has cut a `call` short."""

    __slots__ = ("_mend", "_owner")

    def __init__(self, mend: Callable[[], None] | None = None) -> None:
        self._owner: dict[None, _Thread] = {}
        self._mend = mend

    def acquire(self) -> None:
        """For a caller that is not `inside()`, and that sees to exceptions itself."""
        thread: _Thread = _local.thread
        thread.holding = self
        if self._owner.setdefault(None, thread) is not thread:
            self._wait(thread)

    def release(self) -> None:
        self._release(None)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` under the lock. A caller that is `inside()` may only read."""
        thread: _Thread = _local.thread
        outer = thread.holding
        if outer is not None and self._owner.get(None) is thread:
            return function(*args)
        try:
            self.acquire()
            result = function(*args)
            self._release(outer)
        except BaseException:
            self.acquire()
            try:
                if self._mend is not None:
                    self._mend()
            finally:
                self._release(outer)
            raise
        return result

    def reset(self) -> None:
        """In a forked child, which lacks the thread that may have held it."""
        self._owner.clear()

    def _release(self, outer: "Lock | None") -> None:
        thread: _Thread = self._owner.pop(None)
        thread.holding = outer
        if outer is None and thread.inbox:
            thread.empty_inbox()

    def _wait(self, thread: _Thread) -> None:
        tries = 0
        while self._owner.setdefault(None, thread) is not thread:
            tries += 1
            if tries > _SPINS:
                time.sleep(0)
