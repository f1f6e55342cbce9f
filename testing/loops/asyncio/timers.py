"""The timers of an explored asyncio loop.

On a real loop, timers that were each given a delay are never due at quite the same time, since the
clock has moved between them. So they go off in the order that they were set, though perhaps not in
one round. Those that were given one and the same deadline go off together, in any order.

Delays may also add up to the deadline of an older timeout. The newer timer then comes first only if
the loop took some time before it set the timeout. That is a `Chance`, which opens if two such
timers meet.
"""

import asyncio
import heapq
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVarTuple

from millstream.testing.loops.protocol import BRINK, Chance, Delay, Director, is_short

Ts = TypeVarTuple("Ts")

END_OF_SLEEP = vars(asyncio.futures)["_set_result_unless_cancelled"]
_MOST_OVERDUE = 100
_MOST_OPTIONS = 16
_MOMENT = 1.5 * BRINK  # A wait may end so that a newer timer is due a `BRINK` after an older.
# These read the clock only to see whether a deadline that they were given has passed.
_CHECKS = frozenset({"Timeout.reschedule", "CancelScope._timeout"})


class Timer(asyncio.TimerHandle):
    __slots__ = ("began", "chance", "delay", "serial", "sleeper", "turn")

    serial: int
    began: float  # When it was set.
    chance: Chance | None  # To have set it a moment later than the timers before it.
    sleeper: Any  # The task, if this ends its sleep.
    delay: Delay | None  # Once it has overrun.
    turn: int | None  # That in which the clock was read for its deadline, if it was.


class Timers(asyncio.AbstractEventLoop):
    """The part of a loop that tells the time, and keeps callbacks until they are due."""

    check_thread: Callable[[], None]

    def __init__(self, director: Director, next_serial: Callable[[], int]) -> None:
        self.turns = 0  # The loop counts them.
        self._director = director
        self._next_serial = next_serial
        self.timers: list[tuple[float, int, Timer]] = []  # A heap.
        self._overdue = 0  # How many timers in a row have been set for a time already reached.
        self._read_in: int | None = None  # The turn of a reading that no timer has used.
        self._set_at = 0.0  # When the latest timer was set.
        self._may_take_a_moment = False  # Once after each timer.
        self._chance: Chance | None = None  # The latest to take a moment, if it was at that time.

    def time(self) -> float:
        caller = sys._getframe().f_back
        if caller is None or caller.f_code.co_qualname not in _CHECKS:
            self._read_in = self.turns
            if self._may_take_a_moment and self._set_at == self._director.seconds:
                self._perhaps_take_a_moment()
        return self._director.seconds

    def _perhaps_take_a_moment(self) -> None:
        """The clock is read, as for a timeout, and has not moved since a timer was set."""
        if asyncio._get_running_loop() is self:
            self._may_take_a_moment, self._chance = False, Chance(is_open=False)
            if self._director.choose(2, _describe_moment, chance=self._chance):
                self._director.block_until(self._set_at + _MOMENT)

    def call_later(
        self, delay: float, callback: Callable[[*Ts], object], *args: *Ts, context: object = None
    ) -> asyncio.TimerHandle:
        self._read_in = self.turns
        if callback is not END_OF_SLEEP:
            self.time()
        return self.call_at(self._director.seconds + delay, callback, *args, context=context)

    def call_at(
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.TimerHandle:
        self.check_thread()
        now = self._director.seconds
        # A real clock never stands still, and code that rounds may wait for it to pass a hair.
        self._overdue = self._overdue + 1 if when <= now else 0
        due = _a_hair_after(now) if self._overdue > _MOST_OVERDUE else when
        timer = Timer(when, callback, args, self, context)
        timer.serial, timer.delay, timer.began = self._next_serial(), None, now
        self._chance = self._chance if self._set_at == now else None
        self._may_take_a_moment, self._set_at = True, now
        timer.chance = None if callback is END_OF_SLEEP else self._chance
        timer.sleeper = asyncio.current_task(self) if callback is END_OF_SLEEP else None
        timer.turn, self._read_in = self.turns if self._read_in == self.turns else None, None
        if when <= now and timer.turn is not None:
            timer.turn = -1  # All such are due by the next round.
        heapq.heappush(self.timers, (due, timer.serial, timer))
        if callback is not END_OF_SLEEP and is_short(when - now):
            self._director.add_short_timeout(when, lambda: not timer.cancelled())
        return timer

    def _timer_handle_cancelled(self, handle: Any) -> None:
        if handle.delay is not None:
            self._director.withdraw(handle.delay)
        handle.sleeper = handle.delay = None

    def next_deadline(self) -> float:
        self._drop_cancelled()
        return self.timers[0][0] if self.timers else math.inf

    def _drop_cancelled(self) -> None:
        timers = self.timers
        while timers and timers[0][2].cancelled():
            heapq.heappop(timers)

    def timeouts(self) -> list[float]:
        return [due for due, _, each in self.timers if not (each.sleeper or each.cancelled())]

    def take_due(self) -> list[Timer]:
        """Those that go off in the round that is beginning, in order."""
        timers, now = self.timers, self._director.seconds
        due: list[Timer] = []
        while timers and timers[0][0] <= now:
            due.append(heapq.heappop(timers)[2])
        for timer in due:
            if timer.chance:
                self._open_chances(due)
                break
        if len(due) > 1 and self._director.version >= 4:
            due = [timer for timer in due if not timer.cancelled()]
            if any(timer.turn is None for timer in due):
                self._shuffle_ties(due)
            if not all(timer.sleeper for timer in due):
                self._put_off_some(due)
        return due

    def _open_chances(self, due: list[Timer]) -> None:
        """Those of the timeouts that meet a newer timer, which may be due a moment later."""
        self._drop_cancelled()
        near = [timer for timer in due if not timer.cancelled()]
        near += [timer for _, _, timer in self.timers[:1]]
        oldest = min((timer.began for timer in near), default=0)
        newer = [timer for timer in near if timer.began > oldest]
        for timer in near:
            if timer.chance and any(_meets(each, timer) for each in newer):
                timer.chance.is_open = True

    def _shuffle_ties(self, due: list[Timer]) -> None:
        for first, timer in enumerate(due):
            tied = [each for each in due[first : first + _MOST_OPTIONS] if _ties(timer, each)]
            if any(each.turn is None for each in tied):
                pick = self._director.choose(len(tied), _describe_tie)
                due.insert(first, due.pop(first + pick))

    def _put_off_some(self, due: list[Timer]) -> None:
        """Sleeps keep in step with each other, but a timeout need not with anything."""
        for at in range(1, len(due)):
            before, timer = due[at - 1], due[at]
            if (
                0 <= (before.turn or -1) <= (timer.turn or -1)
                and not (before.sleeper and timer.sleeper)
                and all(each.turn is not None for each in due[at:])
                and self._director.choose(2, _describe_lateness, rare=True)
            ):
                later = _a_hair_after(self._director.seconds)
                for each in due[at:]:
                    heapq.heappush(self.timers, (later, each.serial, each))
                del due[at:]
                return


def _ties(timer: Timer, other: Timer) -> bool:
    return timer.when() == other.when()


def _meets(newer: Timer, older: Timer) -> bool:
    """Whether it would overtake the older one, had that been set a moment later."""
    return newer.began > older.began and -BRINK / 2 < newer.when() - older.when() < 1.25 * BRINK


def _a_hair_after(seconds: float) -> float:
    return seconds + max(1e-9, math.ulp(seconds))


def _describe_tie(pick: int) -> str:
    return f"of the timers that share a deadline, the next to go off overtakes {pick} older"


def _describe_moment(_: int) -> str:
    return "the loop takes a moment between setting two timers"


def _describe_lateness(_: int) -> str:
    return "a timer that was set a moment after another goes off in a later round"
