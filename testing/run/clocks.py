"""The time and the random numbers that a program sees during a run."""

import datetime
import functools
import math
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from millstream.base.contexts import bracket
from millstream.testing.loops.protocol import Director, Loop
from millstream.testing.places import package
from millstream.testing.run import diversions
from millstream.testing.takeovers import Diversion, Takeover

_EPOCH = datetime.datetime(2025, 1, 1, tzinfo=datetime.UTC).timestamp()
_ORIGINS = {"monotonic": 0.0, "perf_counter": 0.0, "time": _EPOCH}
# The standard library times real waits, as in `subprocess.run`, but never by the date. That it
# compares with the program's, as for the expiry of a cookie.
_KEEP_REAL_DATE = frozenset({"_pytest", "logging", "millstream", "trio"})
_KEEP_REAL_TIME = sys.stdlib_module_names | _KEEP_REAL_DATE
_DATES = frozenset({"now", "time", "time_ns", "today", "utcnow"})
_TIME_LOCKS = frozenset({"concurrent", "queue", "threading"})
_CLOCK_NAMES = frozenset({"_time", *_ORIGINS, *(f"{name}_ns" for name in _ORIGINS)})


@bracket
def virtual_time(director: Director, loop: Loop) -> Iterator[None]:
    """Within this, the run's threads tell the time by its clock, and `random` is seeded."""
    state = random.getstate()
    random.seed(0)
    with _takeover.by(_Clocks(director, loop), loop.has_this_thread):
        yield
    random.setstate(state)


class _Clock:
    """Like a real clock, it never shows one time twice, nor less than has passed.

    So a program may divide by a duration, spin until a deadline, or check how long it has slept.
    """

    def __init__(self, origin: float) -> None:
        self._read_at, self._shown = -1.0, origin - 1
        self._tick = 0.0  # What a reading takes: at first next to nothing, and in a spin 1 µs.

    def read(self, seconds: float) -> float:
        self._tick = min(self._tick + 1e-9, 1e-6)
        passed, self._read_at = seconds - self._read_at or self._tick, seconds
        passed = max(passed, round(passed, 9))  # In floats, 0.7 + 0.1 - 0.7 is less than 0.1.
        shown = self._shown + passed
        self._shown = shown if shown - self._shown >= passed else math.nextafter(shown, math.inf)
        return self._shown


class _Clocks:
    def __init__(self, director: Director, loop: Loop) -> None:
        self._director, self._loop = director, loop
        self._home = threading.get_ident()
        self._clocks = {name: _Clock(origin) for name, origin in _ORIGINS.items()}
        self._blocked = 0.0  # The seconds for which `time.sleep` has held up the loop's thread.
        self._began, self._real = time.monotonic(), 0.0

    def stand_in(self, name: str, owner: Any) -> Callable[..., object]:
        if name == "sleep":
            return self._sleep
        if name == "now":
            return lambda tz=None: owner.fromtimestamp(self._read("time"), tz)
        if name == "today":
            return lambda: owner.fromtimestamp(self._read("time"))
        if name == "utcnow":
            return lambda: owner.now(datetime.UTC).replace(tzinfo=None)
        if name.endswith("_ns"):
            return lambda: round(self._read(name.removesuffix("_ns")) * 1e9)
        return functools.partial(self._read, name)

    def _read(self, name: str) -> float:
        if self._director.waited_outside:  # What it waited for has taken real time.
            self._real = time.monotonic() - self._began
        return self._clocks[name].read(self._director.seconds + self._blocked + self._real)

    def _sleep(self, seconds: float) -> None:
        if 0 <= seconds < math.inf and self._loop.sleep(seconds):
            return
        time.sleep(seconds)  # A thread outside the run may need the time.
        if threading.get_ident() == self._home:
            self._blocked += seconds
            self._began += seconds  # Or it would count as real time too.

    def is_real_for(self, name: str, caller: FrameType | None) -> bool:
        """Whether it is machinery that times real waits, as `subprocess.run` does.

        Its code must name a clock, or it only makes a call for the program, as `to_thread` does.
        """
        if caller is None:
            return True
        if package(caller) in _TIME_LOCKS and self._loop.times_waits:
            return not self._loop.has_this_thread()
        is_machinery = package(caller) in (_KEEP_REAL_DATE if name in _DATES else _KEEP_REAL_TIME)
        return is_machinery and not _CLOCK_NAMES.isdisjoint(caller.f_code.co_names)


def _find_stand_in(name: str, owner: object) -> Callable[..., object] | None:
    clocks = _takeover.owner()
    if clocks is None or clocks.is_real_for(name, sys._getframe().f_back):
        return None
    return clocks.stand_in(name, owner)


_takeover = Takeover[_Clocks](Diversion(diversions, _find_stand_in))
