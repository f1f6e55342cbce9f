"""What an event loop must do to be explored, and what it may ask of whoever directs it."""

import abc
import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol, TypeAlias

import attrs

from millstream.base.sites import Site
from millstream.scheduler.backends.simulator.world import Fault
from millstream.streams.loop.bridge import Bridge

LoopName: TypeAlias = Literal["trio", "asyncio"]

VERSION = 4
"""That of the schedules which are written today."""

LAG = 0.25
"""How far, in seconds, the clock may get ahead of devices and threads that have work to do.

Without any lag no timeout could beat a task. Without a bound every timeout could, however generous.
"""

STALL = 0.05
"""A timeout as short as this may go off between any two rounds: the loop may be that slow."""

BRINK = 1e-6
"""How far short of a deadline the clock may stop."""

PATIENCE = 2.0
"""The real seconds to wait for a thread, or for I/O, before going on without it."""

Turn: TypeAlias = Any
"""What a loop runs in one go: under trio a task, and under asyncio a callback's handle."""

Outside: TypeAlias = Literal["nothing", "perhaps", "surely"]
"""Whether a real thread or real I/O is going to wake the program."""


@attrs.define(eq=False)
class Delay:
    """A wait, other than for a device, that lasts until the director calls `end`."""

    kind: Literal["pause", "sleep", "thread", "network"]
    number: int  # Of the async task that waits, of the thread, or of the connection.
    end: Callable[[], object]
    what: str  # What `end` brings about, as in "the end of a pause".
    site: Site | None
    order: int = 0  # Of two that are as plain as each other, the lower goes first.
    at_most: float = math.inf  # The most seconds that the clock may go on while it lasts.


@attrs.define(eq=False)
class Chance:
    """For an option that may be taken only in a run like an earlier one, which passed it by."""

    is_open: bool  # The rest of that run may show that it must not be taken, or that it matters.


class Director(Protocol):
    seconds: float
    """What the loop's clock shows."""
    jitter: bool
    """Whether a sleep that is due becomes a `Delay`."""
    version: int
    """Below `VERSION` while an old schedule is replayed, which must meet the steps that it did."""
    error: BaseException | None
    """The run's outcome, once it has failed."""
    waited_outside: bool
    """Set once the run has waited for something that no schedule governs."""

    def add_task(self, turn: Turn) -> None:
        """The turn can be taken."""

    def add_callbacks(self, call: Callable[[], None]) -> None:
        """Devices have left calls for the loop, which may come between any two turns."""

    def add_delay(self, delay: Delay) -> None: ...

    def add_short_timeout(self, deadline: float, is_set: Callable[[], bool]) -> None:
        """A timer has been set that `is_short`, and is not a sleep's."""

    def withdraw(self, delay: Delay) -> None:
        """Nothing waits for it any more. It may have ended already."""

    def choose(
        self,
        count: int,
        describe: Callable[[int], str],
        *,
        rare: bool = False,
        chance: Chance | None = None,
    ) -> int:
        """Which of `count` alternatives happens, in the middle of a step. The plainest is 0.

        `describe` puts any other in words. A random search takes each as often as the next, unless
        they are `rare`: then it mostly takes 0, so that it gets far into a series of such choices.
        """

    def strikes(self, kind: Fault, what: str) -> bool:
        """Whether a fault strikes at this chance for one. `what` is as in "reset connection 2"."""

    def dealt(self, error: BaseException) -> None:
        """The error comes of a fault, so the program may pass it on, or one that it has caused."""

    def soon(self, chore: Callable[[], object]) -> None:
        """From any thread."""

    def can_go_on(self) -> bool: ...

    def next_task(self) -> Turn | None:
        """The turn that is to be taken now, if any. Other things may be done first."""

    def idle(self, deadline: float) -> float:
        """Nothing can go on. Returns the real seconds to wait for I/O or other threads."""

    def block_until(self, deadline: float) -> None:
        """Move the clock in the middle of a step, which holds up the loop's thread until then."""

    def give_up(self, headline: str) -> None:
        """The program will never end by itself."""

    def stop(self, error: BaseException) -> None:
        """Make this the run's outcome, unless it has one, and cancel the program."""

    def refuse(self, error: Exception) -> None:
        """The program can't be run under this loop, whatever the schedule."""


class Abandoned(BaseException):
    """Raised by a director, to end a run whose tasks can't be made to end."""


class Loop(abc.ABC):
    """One run of an event loop, with the order of its turns and its clock in a director's hands."""

    bridge: Bridge
    """From when `main` starts."""
    opens_round = True
    """Whether the turn last added is the first of a pass of the loop over all that is ready."""
    times_waits = False
    """Whether the timeouts of locks, and of all that is built on them, go by the run's clock."""

    @abc.abstractmethod
    def run(self, main: Callable[[], Awaitable[None]]) -> None: ...

    @abc.abstractmethod
    def cancel(self) -> None:
        """Cancel `main`."""

    def abandon(self) -> Abandoned:
        return Abandoned()

    @abc.abstractmethod
    def rouse(self) -> None:
        """From another thread: have the loop ask its director again."""

    def has_this_thread(self) -> bool:
        """From any other thread: whether it is in step with the run, and so shares its clock."""
        return False

    def sleep(self, seconds: float) -> bool:
        """Block the calling thread for so long by the run's clock. Returns False if it can't."""
        return False

    def settle(self) -> None:
        """A step has been taken, and may have woken threads."""
        return

    def blocked_threads(self) -> list[Site]:
        """Where the program's threads wait."""
        return []

    @abc.abstractmethod
    def tasks(self) -> list[Any]:
        """The program's living tasks, oldest first."""

    @abc.abstractmethod
    def number(self, turn: Turn | None = None) -> int:
        """That of the turn's task, or of the running one. They count from 1, and 0 is no task."""

    @abc.abstractmethod
    def coroutine(self, turn: Turn) -> Any:
        """What a task runs, given it or one of its turns. None for a turn of no task."""

    def is_users_callback(self, turn: Turn) -> bool:
        """Whether the turn calls a function of the program's, outside any task."""
        return False

    def has_users_callbacks(self) -> bool:
        """Whether any such turn is waiting."""
        return False

    @abc.abstractmethod
    def next_deadline(self) -> float: ...

    @abc.abstractmethod
    def timeouts(self) -> list[float]:
        """The deadlines that are not of sleeps, in any order."""

    def next_timeout(self) -> float:
        return min(self.timeouts(), default=math.inf)

    def outside(self) -> Outside:
        """Asked when it is idle, unless it waits for such things by itself."""
        return "nothing"

    @staticmethod
    @abc.abstractmethod
    def is_missed_by(error: BaseException) -> bool:
        """Whether that is how a program for this loop fails under another."""


def is_short(seconds: float) -> bool:
    """Whether a timer that is due so soon may go off in a stall. It allows for rounding."""
    return 0 < seconds < STALL + 1e-7


def unwind(coroutine: Any) -> None:
    """Close the coroutine of an abandoned task. Each `finally` that awaits needs another push."""
    for _ in range(100):
        if getattr(coroutine, "cr_frame", None) is None:
            return
        with contextlib.suppress(BaseException):
            coroutine.close()
