"""The explored loop against asyncio's own, in both directions, on generated programs.

The real loop has real threads, but a clock that the test winds. Only so can I/O be made to end
within a given round of a deadline, and alike on a busy machine.

MILLSTREAM_TEST_PROGRAMS=500 makes a longer search of it.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import os
import random
import selectors
import types

import pytest

from millstream.testing import pause
from millstream.testing.loops.asyncio.timers import END_OF_SLEEP
from millstream.testing.loops.protocol import STALL
from support.exploring import outcomes_of

PROGRAMS = int(os.environ.get("MILLSTREAM_TEST_PROGRAMS", "0"))
# Each of these programs is quick to search, and has a timeout and something that takes time.
SEEDS = range(PROGRAMS) or (117, 156, 190, 232, 236, 313, 357, 436)
MOST_RUNS, REAL_RUNS = (1500, 600) if PROGRAMS else (400, 60)
UNIT = 1 / 32  # A program's timers come to no more than a thread may lag.
LONG = 2 * UNIT  # Unlike a timeout of one unit, this is too long for a stall.
ROUND = 1e-7  # What a round of the real loop takes.
WORKER = concurrent.futures.ThreadPoolExecutor(1)


class Script:
    """Two tasks that share a future, a queue and a log, and may cancel each other."""

    def __init__(self, seed):
        draw = random.Random(seed)
        self.tasks = []
        for name in range(2):
            guard = draw.choice([None, "timeout", "timeout", "wait_for"])
            kinds = ["io", "io", "yield", "yield", "thread", "set", "put", "cancel", "soon"]
            kinds += ["get", "take"] if guard else []  # These may wait for ever.
            # Without jitter, two tasks' sleeps would keep in step.
            kinds += ["sleep", "nap"] * name
            steps = [draw.choice(kinds) for _ in range(draw.choice([2, 3, 3, 4]))]
            self.tasks.append((guard, draw.choice([UNIT, LONG]), steps))

    async def run(self, io):
        self.io, self.log = io, []
        self.future, self.queue = asyncio.get_running_loop().create_future(), asyncio.Queue()
        self.running = [asyncio.create_task(self.guarded(name)) for name in range(2)]
        await asyncio.gather(*self.running, return_exceptions=True)
        return tuple(self.log)

    async def guarded(self, name):
        guard, seconds, steps = self.tasks[name]
        try:
            if guard == "wait_for":
                await asyncio.wait_for(self.take_all(name, steps), seconds)
            else:
                async with asyncio.timeout(guard and seconds):
                    await self.take_all(name, steps)
        except (TimeoutError, asyncio.CancelledError) as error:
            self.log.append(f"{name} {type(error).__name__}")

    async def take_all(self, name, steps):
        for step in steps:
            match step:
                case "io":
                    await self.io()
                case "yield":
                    await asyncio.sleep(0)
                case "sleep":
                    await asyncio.sleep(UNIT)
                case "nap":
                    await asyncio.sleep(UNIT / 2)
                case "thread":
                    await asyncio.to_thread(int)
                case "set" if not self.future.done():
                    self.future.set_result(None)
                case "get":
                    await self.future
                case "put":
                    self.queue.put_nowait(None)
                case "take":
                    await self.queue.get()
                case "cancel":
                    self.running[1 - name].cancel()
                case "soon":
                    asyncio.get_running_loop().call_soon(self.log.append, f"{name} callback")
            self.log.append(f"{name} {step}")


class RealLoop(asyncio.SelectorEventLoop):
    """Asyncio's own rounds, timers and executor calls. A subclass says when things end."""

    def __init__(self):
        super().__init__(selectors.SelectSelector())
        self.now, self.pending = 0.0, []  # What ends each I/O and each call on a thread.
        self.moment, self._clock_resolution = ROUND, 1e-14
        self._selector.select = self._select
        self._ready = Watched(self.between_turns)
        self._default_executor = types.SimpleNamespace(submit=self._submit, shutdown=dict)

    def time(self):
        return self.now

    def call_at(self, *args, **options):
        # No two timers are due at quite the same time, and setting more doesn't close their gap.
        self.moment /= 3
        self.now += self.moment
        return super().call_at(*args, **options)

    def outcome_of(self, script):
        with contextlib.closing(self):
            return self.run_until_complete(script.run(self._io))

    async def _io(self):
        over = asyncio.Event()
        self.pending.append(over.set)
        try:
            await over.wait()
        finally:
            if not over.is_set():
                self.pending.remove(over.set)

    def _submit(self, function):
        def work():
            if future.set_running_or_notify_cancel():
                future.set_result(function())

        future = concurrent.futures.Future()
        self.pending.append(lambda: WORKER.submit(work).result())
        return future

    def _select(self, timeout):
        deadlines = sorted(timer.when() for timer in self._scheduled if not timer.cancelled())
        self.before_round(deadlines, is_idle=timeout != 0)
        return []

    def _write_to_self(self):
        pass  # It never blocks, and so needs no waking.


class Watched(collections.deque):
    def __init__(self, before_each):
        self._before_each = before_each

    def popleft(self):
        self._before_each()
        return super().popleft()


class RandomDelays(RealLoop):
    """Waits take any time, and a round may use up a short timeout. Most end close to a deadline."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.short = draw, []

    def call_at(self, when, callback, *args, **options):
        timer = super().call_at(when, callback, *args, **options)
        if when - self.now <= STALL and callback is not END_OF_SLEEP:
            self.short.append(timer)
        return timer

    def between_turns(self):
        while self.pending and self.draw.random() < 0.1:
            self.pending.pop(self.draw.randrange(len(self.pending)))()

    def before_round(self, deadlines, is_idle):
        draw, deadline = self.draw, min(deadlines, default=None)
        short = [timer.when() for timer in self.short if not timer.cancelled()]
        self.now += ROUND * draw.expovariate(1)
        if is_idle and self.pending and (deadline is None or draw.random() < 0.8):
            if deadline is not None:
                near = deadline - UNIT * draw.choice([0, 0, 0.5, 1]) + draw.uniform(-6, 3) * ROUND
                end = draw.choice([0, draw.uniform(self.now, deadline), near, near, near])
                self.now = max(self.now, min(end, deadline))
            self.pending.pop(draw.randrange(len(self.pending)))()
        elif is_idle:
            self.now = max(self.now, deadline)
        elif short and draw.random() < 0.15:
            self.now = max(self.now, draw.choice(short) + draw.uniform(-3, 3) * ROUND)
        self.between_turns()


class Steered(RealLoop):
    """Anything may take any time. It takes the given turnings, and notes the others."""

    def __init__(self, script, goal, turnings, others):
        super().__init__()
        self.script, self.goal, self.turnings, self.others = script, goal, turnings, others
        self.taken = []

    def choose(self, count):
        log = tuple(getattr(self.script, "log", ()))
        if len(self.taken) >= len(self.turnings) and log == self.goal[: len(log)]:
            self.others += ([*self.taken, other] for other in range(1, count))
        self.taken.append(next(iter(self.turnings[len(self.taken) :]), 0))
        return self.taken[-1]

    def between_turns(self):
        while self.pending and (choice := self.choose(len(self.pending) + 1)):
            self.pending.pop(choice - 1)()

    def before_round(self, deadlines, is_idle):
        self.between_turns()
        if is_idle and self._ready and deadlines and (choice := self.choose(4)):
            self.now = max(self.now, deadlines[0] - (choice - 1) * UNIT / 2 - 10 * ROUND)
        times = [self.now] * bool(self._ready) + deadlines
        if times:
            self.now = max(self.now, times[self.choose(len(times))])
        elif self.pending:
            self.pending.pop(self.choose(len(self.pending)))()


def can_really_happen(script, goal):
    others = [[]]
    while others:
        script.log = []
        if Steered(script, goal, others.pop(), others).outcome_of(script) == goal:
            return True
    return False


@pytest.mark.parametrize("seed", SEEDS)
def test_an_exhaustive_search_reaches_all_real_outcomes_and_no_others(seed):
    script = Script(seed)
    program = functools.partial(script.run, pause)
    report, explored = outcomes_of(program, loop="asyncio", strategy="exhaustive", runs=MOST_RUNS)
    if PROGRAMS and not report.exhausted:
        pytest.skip("It has too many orders.")
    assert report.exhausted
    draw = random.Random(seed)
    real = {RandomDelays(draw).outcome_of(script) for _ in range(REAL_RUNS)}
    assert not real - explored, script.tasks
    assert not [each for each in explored - real if not can_really_happen(script, each)], (
        script.tasks
    )
