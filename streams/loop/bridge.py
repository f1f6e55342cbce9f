"""The bridge to an event loop: all that the library asks of trio or asyncio."""

import abc
import asyncio
import contextvars
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Protocol, TypeAlias

from millstream.streams.loop.inbox import Inbox
from millstream.tracing.record import records

if TYPE_CHECKING:
    from millstream.tracing.record.watch import Watch

SLOW_TURN = 0.003
"""A watched loop whose turns take so many seconds reports each one."""

OnExit: TypeAlias = Callable[[object, BaseException | None, bool], None]
"""Takes an async function's result, its error, and whether it was cancelled."""

Tie: TypeAlias = Callable[[], bool]
"""Whether one async task can't go on, as things stand, before another does."""


class Flag(Protocol):
    """What async tasks wait for. It is set once, on the loop's thread."""

    @property
    def abandoned(self) -> bool:
        """Whether the latest wait for it has been cancelled."""

    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


class Body(Protocol):
    """The async task that runs some block of code."""

    def tie(self) -> Tie | None:
        """Whether it waits for the current task. None if it never will while in that block."""


class Bridge(Inbox, abc.ABC):
    """One event loop. Only `post`, and what concerns stalls, may be called from other threads."""

    check_cancelled: Callable[[], Awaitable[None]] | None = None
    """Raises if the current task is cancelled. Under asyncio, one that is running never is."""

    patience = records.PULSE * 23 // 10
    """The nanoseconds after a turn at which the next is overdue, while the loop is watched."""

    @abc.abstractmethod
    def wake_loop(self) -> None:
        """From any thread: have the loop call `answer` soon."""

    @abc.abstractmethod
    def flag(self) -> Flag: ...

    @abc.abstractmethod
    def flag_if_current(self) -> Flag | None:
        """None unless this loop is running the caller."""

    @abc.abstractmethod
    def checkpoint(self) -> Awaitable[None]: ...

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

    @abc.abstractmethod
    def watch(self, descriptor: int, callback: Callable[[], object]) -> Callable[[], object]:
        """Call `callback` whenever the descriptor is readable. Returns what stops that."""

    def watch_for_stalls(self, thread: int) -> None:
        """Until no trace is on. `thread` is the loop's."""
        if self not in records.watches:
            from millstream.tracing.record.watch import Watch

            Watch(self, thread).start()

    @abc.abstractmethod
    def report_turns(self, watch: "Watch") -> None:
        """Have the loop call `watch.turn` for as long as `watch.is_on`."""

    def prompt(self, watch: "Watch") -> None:
        """A turn is overdue. If the loop doesn't report them all, have it report its next."""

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
        trio_cancelled = getattr(sys.modules.get("trio"), "Cancelled", ())
        return isinstance(error, (asyncio.CancelledError, trio_cancelled))


def always() -> bool:
    """The tie of a task to itself."""
    return True
