"""Watches an event loop, while a trace is on, for stretches in which it takes no turn.

The loop reports its own turns, so a thread that merely wakes late can't invent a stall. That thread
sleeps until a turn is overdue, and then looks at the loop's stack until the loop goes on.
"""

import _thread
import collections
import gc
import sys
from time import perf_counter_ns, process_time_ns, thread_time_ns
from typing import NamedTuple, Protocol

from millstream.base.native import thread_frames
from millstream.base.sites import Site
from millstream.tracing.record import records
from millstream.tracing.record.records import BLOCKED, COLLECTING, NO_GIL, PULSE, Look, Stall
from millstream.tracing.record.spans import span_around
from millstream.tracing.record.stacks import Stack, before_handover, is_busy, stack_of

_KEPT_WAITING = 2 * PULSE  # Longer than Python lets a thread keep the GIL, between instructions.
_HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()
_STUCK = 4  # A loop that is seen at one place so often is not just waiting for the GIL there.


class Loop(Protocol):
    patience: int

    def report_turns(self, watch: "Watch") -> None:
        """From any thread: have the loop call `watch.turn` for as long as `watch.is_on`."""

    def prompt(self, watch: "Watch") -> None:
        """From the watching thread, when a turn is overdue."""


class _Usage(NamedTuple):
    """The processor time used so far, and the number of full garbage collections."""

    time: int
    by_loop: int
    by_process: int
    collections: int


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


class Watch:
    def __init__(self, loop: Loop, thread: int) -> None:
        self.is_on = True
        self._loop, self._thread = loop, thread
        self._last_turn = perf_counter_ns(), False  # And whether the loop then began to wait.
        self._usage = _Usage(0, 0, 0, _full_collections())  # Taken at a recent turn.
        # The watching thread alone changes these.
        self._alarm = self._last_turn[0]  # When it is to wake.
        self._looks: list[Look] = []
        self._places: dict[int, Site] = {}  # Where each thread was when it last woke.
        self._asleep = _thread.allocate_lock()

    def start(self) -> None:
        """Watch until no trace is on, unless another watch has the loop."""
        self._asleep.acquire()
        if not records.add_watch(self._loop, self):
            return
        try:
            self._loop.report_turns(self)
            # A bare thread is not among the program's, which may join or count all that it finds.
            _thread.start_new_thread(self._keep_watch, ())
        except RuntimeError:  # The loop has ended, or the system allows no more threads.
            self.stop()

    def stop(self) -> None:
        if records.remove_watch(self._loop, self):
            self.is_on = False
            self._asleep.release()

    def turn(self, waits: bool = False) -> int:
        """On the loop. Returns the time. With `waits`, the loop owes no turn until it is woken."""
        now = perf_counter_ns()
        if now - self._last_turn[0] >= BLOCKED:
            self._publish(now)
        self._last_turn = now, waits
        if now - self._usage.time >= PULSE:
            self._usage = _Usage(now, thread_time_ns(), process_time_ns(), _full_collections())
        return now

    def excuse(self) -> None:
        """The loop is not running, as between two calls of `run_until_complete`."""
        self._last_turn = perf_counter_ns(), False

    def stall(self, now: int) -> Stall | None:
        """From any thread: the stall that is going on."""
        since, waits = self._last_turn
        alarm = self._alarm
        if waits:  # If even the watching thread can't wake, neither could the loop.
            since = max(since, alarm)
        if now - since < BLOCKED:
            return None
        looks = [look for look in self._looks.copy() if since < look.time <= now]
        note = ""
        if sum(look.late for look in looks) + max(now - alarm, 0) > (now - since) / 2:
            seen = collections.Counter(look.stack for look in looks)
            moves = waits or max(seen.values(), default=0) < _STUCK or Stack() in seen
            if _HAS_GIL and moves and self._others_ran(now - since, waits):
                note = NO_GIL
            elif not waits and _full_collections() > self._usage.collections:
                note = COLLECTING
        return Stall(self._thread, since, now, looks, note)

    def _others_ran(self, length: int, waits: bool) -> bool:
        """Whether it was other threads that used the processor, and not the loop's."""
        if not (self._usage.time and (waits or _thread.get_ident() == self._thread)):
            return False
        by_loop = 0 if waits else thread_time_ns() - self._usage.by_loop
        by_others = process_time_ns() - self._usage.by_process - by_loop
        return by_loop < length / 10 < by_others

    def _publish(self, now: int) -> None:
        if self.is_on and (stall := self.stall(now)) is not None:
            for log in records.active:
                log.stalls.append(stall)

    # On the watching thread.

    def _keep_watch(self) -> None:
        patience = self._loop.patience
        while self.is_on:
            now = perf_counter_ns()
            since, waits = self._last_turn
            if self._looks and (waits or self._looks[-1].time <= since):
                self._looks = []
            overdue = now - (max(since, self._alarm) if waits else since)
            self._look_around(now, overdue >= patience)
            if overdue < patience:
                self._alarm = now + patience - overdue
            else:
                if waits:
                    self._publish(now)
                self._loop.prompt(self)
                # The looks at a long stall grow rarer, so that there are never many.
                self._alarm = now + max(PULSE, 0 if waits else overdue // 50)
            self._asleep.acquire(timeout=(self._alarm - now) / 1e9)

    def _look_around(self, now: int, is_overdue: bool) -> None:
        if not (is_overdue or _HAS_GIL):  # Without a GIL, nobody needs the threads' places.
            return
        frames = thread_frames()
        del frames[_thread.get_ident()]
        frame, before = frames.pop(self._thread, None), self._places
        self._places = {thread: (each.f_code, each.f_lasti) for thread, each in frames.items()}
        if not is_overdue:
            return
        late, rival = max(now - self._alarm, 0), Stack()
        if late >= _KEPT_WAITING:  # Whoever kept the GIL from this thread has only just let go.
            moved = (it for key, it in frames.items() if self._places[key] != before.get(key))
            if len(busy := list(filter(is_busy, moved))) == 1:
                rival = stack_of(before_handover(busy[0]))
            frame = before_handover(frame)
        self._looks.append(Look(now, late, stack_of(frame), span_around(frame), rival))
