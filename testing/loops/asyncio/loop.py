"""An asyncio event loop with its clock, and all that comes from outside, in a director's hands.

As on asyncio's own, callbacks run first in, first out, in rounds. Each round begins by taking in
what devices have posted, and then the timers that are due. So the loop has only ever one turn to
offer, and what the director chooses is when other things end.

What wakes a task just before a round may be in time for that round, or may come once it has been
drawn up. Callbacks have the same order either way. That changes only the places at which timers and
arrivals can join them, so the second way is a `Chance`, which opens if any does.
"""

import asyncio
import functools
import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVarTuple

import sniffio

from millstream.streams.loop.asyncio_bridge import AsyncioBridge
from millstream.testing.loops.asyncio.failures import Failures
from millstream.testing.loops.asyncio.sets import Sets
from millstream.testing.loops.asyncio.tasks import Tasks, task_of
from millstream.testing.loops.asyncio.threads import Threads
from millstream.testing.loops.asyncio.timers import END_OF_SLEEP, Timers
from millstream.testing.loops.asyncio.world import World
from millstream.testing.loops.protocol import Abandoned, Chance, Delay, Director, Loop, unwind
from millstream.testing.places import whereabouts

Ts = TypeVarTuple("Ts")

_WITHOUT_A_LOOP = (
    "no running event loop",
    "no current event loop",
    "trio.run received unrecognized yield message",
)
_set_running_loop = asyncio._set_running_loop


class _Handle(asyncio.Handle):
    __slots__ = ()

    _callback: Any
    _run: Callable[[], None]


class _Bridge(AsyncioBridge):
    def wake_loop(self) -> None:
        """The waiters resume in turns of their own, so that a schedule decides their order."""
        self._loop.arrive(_Handle(self.answer, (), self._loop_ref(), None))  # type: ignore[arg-type]

    def watch_for_stalls(self, thread: int) -> None:
        """Virtual time doesn't pass within a turn."""

    def call_when_closed(self, function: Callable[[], object]) -> Callable[[], None]:
        return lambda: None  # This loop is always wound down.


class AsyncioLoop(Failures, Threads, Tasks, Sets, Timers, World, Loop):
    def __init__(self, director: Director) -> None:
        Tasks.__init__(self, director)
        Failures.__init__(self)
        Sets.__init__(self, director)
        Threads.__init__(self, director, self.next_number)
        Timers.__init__(self, director, self.next_serial)
        World.__init__(self, director, self.next_number, self.arrive)
        self._director = director
        self._ready: deque[_Handle] = deque()
        self._left = 0  # How many of those belong to the round that has begun.
        self._polled = 0  # How many came from outside to end an idle wait, until their round.
        self._arrivals: deque[_Handle] = deque()  # For the next round. Any thread appends.
        self._engaged = False  # Whether the director has a turn of ours, or one is being taken.
        self._chances: list[Chance] = []  # Those since the loop last had nothing to run.
        self._doomed: set[object] = set()  # Tasks to cancel just before their next turns.
        self._swept: dict[int, int] = {}  # See `cancel_in_order`.
        self._generators = weakref.WeakKeyDictionary[AsyncGenerator[Any], None]()
        self._main: asyncio.Task[None] | None = None
        self._debug = self._closed = False

    # Running.

    def run(self, main: Callable[[], Awaitable[None]]) -> None:
        with (
            self.in_memory(self.has_this_thread),
            self.keeping_threads_in_step(),
            self.ordering_sets(),
            self.watching_gathers(),
        ):
            self._run(main)

    def _run(self, main: Callable[[], Awaitable[None]]) -> None:
        self._home = threading.get_ident()
        self.bridge = bridge = _Bridge(self, with_doorbell=False)
        bridge.install()
        sniffio.current_async_library_cvar.set(None)  # It may be left from a loop outside.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(self._generators.setdefault, self._finalize)
        _set_running_loop(self)
        try:
            self._main = self.create_task(main())
            self._run_until_done([self._main])
            self._wind_down()
        except BaseException as error:
            self._closed = True
            for task in self.tasks()[::-1]:
                unwind(task.get_coro())
            if not isinstance(error, Abandoned):
                raise
        finally:
            self._closed = True
            _set_running_loop(None)
            sys.set_asyncgen_hooks(*hooks)

    def _wind_down(self) -> None:
        """As `asyncio.run` does: cancel what is left, close generators, and wait for threads."""
        while self.tasks() or self._generators or self.awaits_threads():
            if tasks := self.tasks():
                for task in tasks:
                    task.cancel()
                self._run_until_done(tasks)
            elif self._generators:
                self._run_until_done([self.create_task(self.shutdown_asyncgens())])
            else:
                self._run_while(self.awaits_threads)
        self.report_lost_failures()

    def _run_until_done(self, tasks: list[asyncio.Task[Any]]) -> None:
        waiting = [None] * len(tasks)
        for task in tasks:
            task.add_done_callback(lambda _: waiting.pop())
        self._run_while(waiting.__len__)

    def _run_while(self, wanted: Callable[[], object]) -> None:
        director = self._director
        while wanted() or self._left:
            self.settle()
            if not (self._engaged or director.can_go_on()):
                if not wanted():  # The last of the threads has just ended.
                    return
                self._idle()
                continue
            _set_running_loop(None)  # A device's functions run now, and a worker has no loop.
            try:
                handle = director.next_task()
            finally:
                _set_running_loop(self)
            if handle is not None:
                self._take(handle)

    def settle(self) -> None:
        lockstep = self.lockstep
        if lockstep.runners or lockstep.posts:
            lockstep.settle()
            self._offer()
            while self._engaged and lockstep.slow_the_loop():
                lockstep.settle()
        elif not self._engaged and (self._ready or self._arrivals or self.timers):
            self._offer()

    def _idle(self) -> None:
        deadline = self.next_deadline()
        if not self.lockstep.await_outside(deadline, self.next_timeout, self._is_woken):
            self._director.idle(deadline)

    def _is_woken(self) -> bool:
        return bool(self._arrivals) or self._director.can_go_on()

    def _offer(self) -> None:
        ready = self._ready
        while not self._engaged:
            if not ready:
                if self._chances:
                    self._chances = []
                self._poll()
                if not ready:
                    return
                self._polled = len(ready) if self._director.version >= 4 else 0
            # A round must open with a turn, for the director to move the clock before it.
            if (self._left or self._director.version < 4) and ready[0].cancelled():
                self._pop()
            else:
                self._engaged, self.opens_round = True, not self._left
                self._director.add_task(ready[0])

    def _pop(self) -> None:
        if not self._left:
            self._begin_round()
        self._left -= 1
        self._ready.popleft()

    def _begin_round(self) -> None:
        ready = self._ready
        # On a real loop, no task that I/O wakes has its turn behind the timers of the same round.
        late = [ready.pop() for _ in range(len(ready) - self._polled)] if self._polled else ()
        waiting = len(ready) if self._chances else math.inf
        self._poll()
        self._left, self._polled, self.opens_round = len(ready), 0, False
        while self._left > waiting and self._chances:
            self._chances.pop().is_open = True
        ready.extend(reversed(late))

    def _perhaps_begin_round(self) -> None:
        """A callback that comes from outside the loop's turns may be too late for this round."""
        if self._engaged and not self._polled:
            self._chances.append(chance := Chance(is_open=False))
            if self._director.choose(2, _describe_late_wake_up, chance=chance):
                self._begin_round()

    def _poll(self) -> None:
        ready: deque[Any] = self._ready
        while self._arrivals:
            ready.append(self._arrivals.popleft())
        if not self.timers or self.timers[0][0] > self._director.seconds:
            return
        for timer in self.take_due():
            if timer.sleeper is None or not self._director.jitter:
                ready.append(timer)
            elif not timer.cancelled():
                self._oversleep(timer)

    def _oversleep(self, timer: Any) -> None:
        place, wake = whereabouts(timer.sleeper.get_coro()), functools.partial(self.arrive, timer)
        number, site = self.number(timer.sleeper), place and place[1]
        timer.delay = Delay("sleep", number, wake, "the end of a sleep", site, timer.serial)
        self._director.add_delay(timer.delay)

    def _take(self, handle: _Handle) -> None:
        self._pop()
        self.turns += 1
        task = task_of(handle)
        if task is not None and self._doomed and task in self._doomed:
            self._doomed.remove(task)
            task.cancel()
        try:
            if not handle.cancelled():
                handle._run()
        except (KeyboardInterrupt, SystemExit) as error:
            self._director.stop(error)
        self._engaged = False
        if self._swept:
            self._swept.clear()
        if task is not None:
            handle._callback = None  # The director may keep the turn, and must not keep the task.
            if task.done():
                self.retire(task)
            del task  # Its error may hold this frame, and it would then outlive its last reference.

    def arrive(self, handle: _Handle) -> None:
        """From any thread: have a callback run in the next round."""
        self._arrivals.append(handle)
        if threading.get_ident() == self._home:
            self._offer()
        else:
            self.rouse()

    # For the director.

    def cancel(self) -> None:
        running = asyncio.current_task(self)
        for task in self.tasks() if self._main is None or self._main.done() else [self._main]:
            if task is not running:
                task.cancel()

    def rouse(self) -> None:
        self.lockstep.bell.ring()

    def is_users_callback(self, turn: _Handle) -> bool:
        callback = turn._callback
        if callback is None or callback is END_OF_SLEEP or task_of(turn) is not None:
            return False
        return not str(getattr(callback, "__module__", "")).startswith("millstream.")

    def has_users_callbacks(self) -> bool:
        return any(map(self.is_users_callback, [*self._ready, *self._arrivals]))

    def next_deadline(self) -> float:
        deadline = super().next_deadline() if self.timers else math.inf
        return min(deadline, self.lockstep.next_deadline()) if self.lockstep.runners else deadline

    def timeouts(self) -> list[float]:
        of_threads = self.lockstep.next_timeout() if self.lockstep.runners else math.inf
        return super().timeouts() + [of_threads] * (of_threads < math.inf)

    @staticmethod
    def is_missed_by(error: BaseException) -> bool:
        kinds = RuntimeError, TypeError, DeprecationWarning
        return type(error) in kinds and any(words in str(error) for words in _WITHOUT_A_LOOP)

    # For its tasks.

    def cancel_as_it_wakes(self, task: asyncio.Task[Any]) -> None:
        self._doomed.add(task)

    def cancel_in_order(self, number: int, cancel: Callable[[], bool]) -> bool:
        """For old schedules: put its turn before those of younger tasks, just cancelled."""
        ready, swept = self._ready, self._swept
        place = before = len(ready)
        cancelled = cancel()
        added = [ready.pop() for _ in range(len(ready) - before)]
        while place and swept.get(id(ready[place - 1]), -1) > number:
            place -= 1
        for handle in added:
            swept[id(handle)] = number
            ready.insert(place, handle)
        return cancelled

    # Asyncio's interface.

    def call_soon(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.Handle:
        if self._closed:
            raise RuntimeError("Event loop is closed")
        if threading.get_ident() != self._home:
            self.check_thread()
            return self.call_soon_threadsafe(callback, *args, context=context)
        if self.lockstep.posts:
            self.lockstep.take_posts()
        handle = _Handle(callback, args, self, context)
        if self.opens_round:
            self._perhaps_begin_round()
        self._ready.append(handle)
        if not self._engaged:
            self._offer()
        return handle

    def call_soon_threadsafe(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.Handle:
        if self._closed or threading.get_ident() == self._home:
            return self.call_soon(callback, *args, context=context)
        handle = _Handle(callback, args, self, context)
        self.lockstep.post(functools.partial(self._append, handle))
        return handle

    def _append(self, handle: _Handle) -> None:
        if self.opens_round:
            self._perhaps_begin_round()
        self._ready.append(handle)
        self._offer()

    async def shutdown_asyncgens(self) -> None:
        generators = list(self._generators)
        self._generators.clear()
        closing = [generator.aclose() for generator in generators]
        for error in await asyncio.gather(*closing, return_exceptions=True):
            if isinstance(error, Exception):
                message = "An async generator failed as it was closed"
                self.call_exception_handler({"message": message, "exception": error})

    def _finalize(self, generator: AsyncGenerator[Any]) -> None:
        if not self._closed:
            self.call_soon_threadsafe(self.create_task, generator.aclose())

    def get_debug(self) -> bool:
        return self._debug

    def set_debug(self, enabled: bool) -> None:
        self._debug = enabled

    def is_running(self) -> bool:
        return not self._closed

    def is_closed(self) -> bool:
        return self._closed


def _describe_late_wake_up(_: int) -> str:
    return "a wake-up comes just too late for the round that the loop has drawn up"
