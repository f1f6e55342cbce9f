"""The short lock that guards a device's state, with or without the GIL.

An ordinary lock can't serve, since Python runs code between any two instructions: a finalizer or a
signal handler may call back into the library, and Ctrl-C may raise. So:

- A thread knows whether it is inside one of these locks. Code that could have interrupted it asks
  `inside()`, and if so leaves its call with `later`, to be made when the thread lets go. That is
  why no thread waits for itself, and none holds two of them in order to change something.
- Such code may still read under a second lock, whose holder may be doing the same the other way
  round. So these readers go one at a time, and don't wait for a holder that is waiting its turn.
- Taking the lock is one atomic step, which also records the owner.
  After an exception, a thread can therefore take it "again" without knowing whether it
  still has it, mend what it was changing, and only then let go.
- A thread that finds it taken doesn't queue for it, but steps aside and tries again. A queued
  thread would be handed the lock while it still lacked the GIL, and two threads would then take
  turns at every task.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from millstream.base import native
from millstream.base.log import logger

T = TypeVar("T")

_SPINS = 50  # Without the GIL, the holder is running too, and is done within this many tries.


class _Thread:
    __slots__ = ("emptying", "holding", "id", "inbox")

    def __init__(self) -> None:
        self.id = native.thread_id()
        self.holding: Lock | None = None
        self.inbox: list[tuple[Callable[..., object], tuple[object, ...]]] = []
        self.emptying = False

    def empty_inbox(self) -> None:
        if self.emptying:  # One of its calls has let go of a lock. The next must not overtake it.
            return
        try:
            self.emptying = True
            while self.inbox:
                function, args = self.inbox.pop(0)
                try:
                    function(*args)
                except Exception:
                    logger.exception("A call from a finalizer or a signal handler failed.")
            self.emptying = False
        except BaseException:
            self.emptying = False
            raise
        if self.inbox:  # It came just as the loop ended.
            self.empty_inbox()


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


_local = _Local()
_turn = native.new_latch()  # Held by the one thread that is reading from inside another lock.
_halted: set[int] = set()  # The threads that wait for it. What they have locked stands still.


def _after_fork() -> None:
    _halted.clear()
    if native.holder(_turn, None):
        native.vacate(_turn, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def inside() -> bool:
    """Whether this code has interrupted its own thread in the middle of a locked change."""
    thread: _Thread = native.thread_of(_local)
    return thread.holding is not None


def later(function: Callable[..., object], *args: object) -> None:
    """Call `function` as soon as this thread is inside no lock, which may be now."""
    thread: _Thread = native.thread_of(_local)
    if thread.holding is None:
        function(*args)
    else:
        thread.inbox.append((function, args))


class Lock:
    """`mend` makes the guarded state whole, if an exception has cut a `call` short."""

    __slots__ = ("_holder", "_latch", "_mend")

    def __init__(self, mend: Callable[[], None] | None = None) -> None:
        self._latch = native.new_latch()
        self._mend = mend

    def enter(self) -> bool:
        """Take the lock, unless the caller is `inside()`. The caller sees to exceptions itself."""
        thread: _Thread = native.thread_of(_local)
        if thread.holding is not None:
            return False
        thread.holding = self
        if native.claim(self._latch, None, thread.id) != thread.id:
            self._wait(thread)
        self._holder = thread
        return True

    def acquire(self) -> None:
        """The same, for a caller that is inside no lock, or that may have this one already."""
        thread: _Thread = native.thread_of(_local)
        thread.holding = self
        if native.claim(self._latch, None, thread.id) != thread.id:
            self._wait(thread)
        self._holder = thread

    def release(self) -> None:
        thread = self._holder
        native.vacate(self._latch, None)
        thread.holding = None
        if thread.inbox:
            thread.empty_inbox()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` under the lock. A caller that is `inside()` may only read."""
        result: T = self.apply(function, args)
        return result

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """`call`, in a form that compiled code can call in C."""
        thread: _Thread = native.thread_of(_local)
        if thread.holding is not None:
            return self._read(thread, function, args)
        try:
            thread.holding = self
            if native.claim(self._latch, None, thread.id) != thread.id:
                self._wait(thread)
            self._holder = thread
            result = function(*args)
            self.release()
        except BaseException:
            self.acquire()
            try:
                if self._mend is not None:
                    self._mend()
            finally:
                self.release()
            raise
        return result

    def reset(self) -> None:
        """In a forked child, which lacks the thread that may have held it."""
        self._latch = native.new_latch()

    def _read(self, thread: _Thread, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """`apply`, for a caller that is `inside()`."""
        me = thread.id
        if native.holder(self._latch, None) == me:
            return function(*args)
        had_turn = native.holder(_turn, None) == me
        try:
            while native.claim(_turn, None, me) != me:
                _halted.add(me)
                time.sleep(0)
            _halted.discard(me)
            while (holder := native.claim(self._latch, None, me)) != me:
                if holder in _halted and native.holder(self._latch, None) == holder:
                    break
                time.sleep(0)
            return function(*args)
        finally:
            _halted.discard(me)
            if native.holder(self._latch, None) == me:
                native.vacate(self._latch, None)
            if not had_turn and native.holder(_turn, None) == me:
                native.vacate(_turn, None)

    def _wait(self, thread: _Thread) -> None:
        tries = 0
        while native.claim(self._latch, None, thread.id) != thread.id:
            tries += 1
            if tries > _SPINS:
                time.sleep(0)
