"""The bridge to an event loop: all that the library asks of trio or asyncio."""

import abc
import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeAlias

import trio

from millstream.base.log import logger

uninterrupted = trio.lowlevel.enable_ki_protection
"""Under trio, puts Ctrl-C off until a function's next checkpoint. Not for compiled modules."""

OnExit: TypeAlias = Callable[[object, BaseException | None, bool], None]
"""Takes an async function's result, its error, and whether it was cancelled."""

Tie: TypeAlias = Callable[[], bool]
"""Whether one async task can't go on, as things stand, before another does."""


class Flag(Protocol):
    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


class Body(Protocol):
    """The async task that runs some block of code."""

    def tie(self) -> Tie | None:
        """Whether it waits for the current task. None if it never will while in that block."""


class Bridge(abc.ABC):
    """One event loop. Only `post`, `add` and `ring` may be called from other threads."""

    def __init__(self) -> None:
        self.inbox: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self.draining = False  # Whether the code that is running was called by `drain`.
        self._woken = False  # Whether a drain is on its way. Two at once would be harmless.

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Call `function` on the loop, in order. Only Ctrl-C can make that happen twice."""
        self.inbox.append((function, args))
        self.ring()

    def add(self, function: Callable[..., object], *args: object) -> None:
        """The half of `post` that may be done under a lock. `ring` must follow."""
        self.inbox.append((function, args))

    def ring(self) -> None:
        """Wake the loop, once for each batch."""
        if self._woken:
            return
        try:
            self._woken = True
            self._call_soon(self._awake)
        except (RuntimeError, ReferenceError):  # With the loop gone, nobody is left to tell.
            pass
        except BaseException:
            self._call_soon(self._awake)
            raise

    def _awake(self) -> None:
        try:
            self._woken = False
            self.drain()
        except BaseException:
            self._call_soon(self._awake)
            raise

    @uninterrupted
    def drain(self) -> None:
        """Make the calls posted so far. Those that they post wait, so the loop gets its turn."""
        inbox = self.inbox
        if not inbox or self.draining:
            return
        try:
            self.draining = True
            for _ in range(len(inbox)):
                function, args = inbox[0]  # It stays until it has been made.
                try:
                    function(*args)
                except Exception:  # One that escaped would end trio's whole run.
                    logger.exception("Internal error in %r", function)
                inbox.popleft()
            self.draining = False
        except BaseException:
            self.draining = False
            self.ring()
            raise

    def call_as_posted(self, function: Callable[..., object], *args: object) -> None:
        """Call `function` now, ahead of its turn."""
        was_draining, self.draining = self.draining, True
        try:
            function(*args)
        finally:
            self.draining = was_draining

    @abc.abstractmethod
    def _call_soon(self, function: Callable[[], None]) -> None: ...

    @abc.abstractmethod
    def is_current(self) -> bool:
        """Whether this loop is running the caller."""

    @abc.abstractmethod
    def flag(self) -> Flag: ...

    def task_flag(self) -> Flag:
        """A flag for one wait of one waiter, which a posted call is likely to set soon."""
        return self.flag()

    @abc.abstractmethod
    def checkpoint(self) -> Awaitable[None]: ...

    @abc.abstractmethod
    def raise_if_cancelled(self) -> Awaitable[None] | None:
        """What to await for that, if anything: under asyncio a running task is never cancelled."""

    @abc.abstractmethod
    def sleep(self, seconds: float) -> Awaitable[None]: ...

    @abc.abstractmethod
    async def wait_at_most(self, flag: Flag, seconds: float) -> None: ...

    @abc.abstractmethod
    async def wait_shielded(self, flag: Flag) -> None:
        """Wait for the flag, but for a second Ctrl-C. A cancellation takes effect afterwards."""

    @abc.abstractmethod
    def body(self) -> Body:
        """The current async task, from here on."""

    @abc.abstractmethod
    def spawn(
        self,
        function: Callable[[], Awaitable[object]],
        context: contextvars.Context,
        on_exit: OnExit,
    ) -> Callable[[], object]:
        """Run an async function in a task that has no parent. Returns what cancels it."""

    def call_when_closed(self, function: Callable[[], object]) -> Callable[[], None]:
        """Call `function` if the loop is closed without being wound down. Returns what stops that.

        That can't happen to trio's.
        """
        return lambda: None

    def interruptions(self, error: BaseException) -> int:
        """How many presses of Ctrl-C have led to `error`."""
        presses = 0
        cause: BaseException | None = error
        while isinstance(cause, KeyboardInterrupt) and presses < 2:
            presses, cause = presses + 1, cause.__context__
        return presses

    @staticmethod
    def is_cancellation(error: BaseException | None) -> bool:
        return isinstance(error, trio.Cancelled | asyncio.CancelledError)


def always() -> bool:
    """The tie of a task to itself."""
    return True
