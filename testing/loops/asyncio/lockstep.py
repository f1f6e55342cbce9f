"""The threads of an explored asyncio program, which take turns with its loop.

They are real, but only one of them or the loop runs at a time. A thread goes on until it has to
wait, and the director says when it resumes. Waits are timed by the run's clock.
"""

import asyncio
import functools
import math
import operator
import threading
from collections import deque
from collections.abc import Callable

from millstream.testing.loops.asyncio.outsiders import Outsiders
from millstream.testing.loops.asyncio.runners import Runner, Signal, Wait, Worker, name_of
from millstream.testing.loops.protocol import LAG, PATIENCE, STALL, Abandoned, Delay, Director
from millstream.testing.places import calling_line

# Code takes no time. So that the clock can pass a thread which never waits for long, each sleep
# takes a little, and a thread rests after so many steps.
_SHORTEST_SLEEP = 1e-4
_STEPS_PER_REST, _REST = 100, 0.01
_OVERRUN = 0.25  # The share of its length that a wait adds to its thread's slack.
_has_stopped = operator.attrgetter("wait")


class _Local(threading.local):
    runner: Runner | None = None  # That of the calling thread, while it is in step.


class _Aside:
    def __init__(self, local: _Local) -> None:
        self._local = local

    def __enter__(self) -> None:
        self._runner, self._local.runner = self._local.runner, None

    def __exit__(self, *exc_info: object) -> None:
        self._local.runner = self._runner


class Lockstep:
    governs_all = True  # Or only the calls that the loop gives to threads.

    def __init__(self, director: Director, next_number: Callable[[], int]) -> None:
        self.director = director
        self.posts: deque[Callable[[], object]] = deque()  # For the loop. Any thread appends.
        self.bell = Signal()  # Rung by other threads, when they have left the loop something to do.
        self._next_number = next_number
        self._local = _Local()
        self._home = Runner(0, "", None)  # Stands for the loop's own thread.
        self.runners: list[Runner] = []  # Any thread appends, and the loop's removes.
        self.idle: list[Worker] = []  # Those of the default executor that wait for a call.
        self._beats = 0  # Goes up for as long as the loop's thread attends to the others.
        self._slack = STALL  # How much longer the loop may yet be slow.
        self._interrupt: KeyboardInterrupt | None = None

    # From any thread.

    def runner(self) -> Runner | None:
        return self._local.runner

    def has_this_thread(self) -> bool:
        """One that runs a loop of its own is out of step for so long, since that loop is real."""
        runner = self._local.runner
        if runner is None or runner.free:
            return False
        return runner is self._home or asyncio._get_running_loop() is None

    def aside(self) -> _Aside:
        """Within this, the calling thread really waits, and starts threads that are not in step."""
        return _Aside(self._local)

    def new_runner(self, function: object, *, is_call: bool) -> Runner:
        return Runner(self._next_number(), name_of(function), calling_line(), is_call)

    def enlist(self, runner: Runner) -> None:
        """A thread is on its way to `begin` it, or will be once it is no longer queued."""
        self.runners.append(runner)
        self._await(runner)

    def enlist_stopped(self, runner: Runner, thread: threading.Thread) -> None:
        """Like `enlist`, with no wait for the thread, which is to `go_on` in place of `begin`."""
        runner.thread, runner.steps = thread, 1
        self._stop(runner, _first_wait(runner))
        self.runners.append(runner)

    def wait(
        self,
        is_over: Callable[[], bool],
        timeout: float | None = None,
        what: str = "the end of a thread's wait",
    ) -> bool | None:
        """Returns whether it is over, or None if the thread is not in step and must really wait."""
        deadline = math.inf if timeout is None else self.director.seconds + timeout
        while self.has_this_thread():
            if (over := is_over()) or self.director.seconds >= deadline:
                return over
            self._stop_at(wait := Wait(what, calling_line(), is_over, deadline))
            if self._times_out_first(wait):
                return False
        return None

    def sleep(self, seconds: float) -> bool:
        """Returns False if the thread is not in step, and must really sleep."""
        timeout = max(seconds, _SHORTEST_SLEEP)
        return self.wait(Wait.never, timeout, "the end of a thread's sleep") is not None

    def give_way(self, what: str = "the next step of a thread") -> None:
        """Others may go first, although the calling thread has nothing to wait for."""
        if self.has_this_thread():
            self._stop_at(Wait(what, calling_line()))

    def interrupt(self, error: KeyboardInterrupt) -> None:
        """Have the loop's thread raise this, as soon as no other is in the middle of a step."""
        self._interrupt = error

    def count_ready(self) -> int:
        return len(self._ready())

    def post(self, arrive: Callable[[], object]) -> None:
        """Have the loop's thread call this before it does anything more."""
        runner = self._local.runner
        in_the_program = runner is not None and not runner.returned
        if in_the_program:
            self.give_way("a thread's call to the loop")
        self.posts.append(arrive)
        self.bell.ring()
        if in_the_program:
            self.give_way("what follows a thread's call to the loop")

    # From a runner's own thread.

    def begin(self, runner: Runner, *, at_once: bool = False) -> None:
        runner.thread, self._local.runner = threading.current_thread(), runner
        self._stop_at(_first_wait(runner, at_once))
        if runner.doomed:  # The run ended while it was queued.
            raise Abandoned

    def go_on(self, runner: Runner) -> None:
        """Wait for the first turn of one that was enlisted as stopped."""
        self._await_turn(runner)
        self._local.runner = runner

    def returned(self, runner: Runner) -> None:
        """Its call has an outcome. Handing that over is a step of its own."""
        self._stop_at(Wait(f"the word from {runner.name}() on a thread", runner.site))
        runner.returned = True

    def end(self, runner: Runner) -> None:
        """From any thread, if it never began."""
        if self._local.runner is runner:
            self._local.runner = None
        runner.end()
        self.bell.ring()

    def _times_out_first(self, wait: Wait) -> bool:
        """Woken close to its deadline, a thread may have given up already, unseen by the waker."""
        runner, director = self._local.runner, self.director
        if runner is None or runner.free or wait.deadline > runner.ready_at + self._slack:
            return False
        if runner.ready_at == math.inf or not wait.is_over():
            return False
        if not director.choose(2, lambda _: f"a timeout is just ahead of {wait}", rare=True):
            return False
        self._slack -= max(wait.deadline - director.seconds, 0)
        director.block_until(wait.deadline)
        return True

    def _stop_at(self, wait: Wait) -> None:
        runner = self._local.runner
        if runner is None or runner.free:
            return
        with self.aside():
            if runner is self._home:
                self._hold_up(wait)
                return
            runner.steps += 1
            if self.governs_all and runner.steps % _STEPS_PER_REST == 0:
                rested = self.director.seconds + _REST
                self._park(runner, Wait(wait.what, wait.site, Wait.never, rested))
            self._park(runner, wait)

    def _park(self, runner: Runner, wait: Wait) -> None:
        if not runner.free:
            self._stop(runner, wait)
            self.bell.ring()
            self._await_turn(runner)

    def _stop(self, runner: Runner, wait: Wait) -> None:
        runner.due = wait.due(now := self.director.seconds)
        runner.slack = min(runner.slack + _OVERRUN * (runner.due - now), LAG)
        runner.stop_at(wait)

    def _await_turn(self, runner: Runner) -> None:
        beats = self._beats
        while not runner.await_turn():
            # The loop's thread may be waiting for this one in a way that we can't see.
            wait = runner.wait
            if beats == self._beats and wait and wait.due(self.director.seconds) < math.inf:
                runner.set_free()
            beats = self._beats
        if runner.doomed:
            raise Abandoned
        runner.slack = max(runner.slack - max(self.director.seconds - runner.due, 0), 0)

    # From the loop's thread.

    def take_charge(self) -> None:
        self._local.runner = self._home
        self._outsiders = Outsiders(self.director, self.bell)

    def settle(self) -> None:
        """Wait until no thread runs, and offer the director those that could go on."""
        ready = self._gather()
        for runner in self.runners:
            if runner not in ready:
                self._withdraw(runner)
            elif runner.delay is None:
                wait, resume = ready[runner], functools.partial(self._take_step, runner)
                runner.delay = Delay("thread", runner.number, resume, wait.what, wait.site)
                runner.delay.at_most = runner.slack if self.governs_all else math.inf
                self.director.add_delay(runner.delay)

    def slow_the_loop(self) -> bool:
        """It has work to do, but a thread's short wait may run out first. Returns if one has."""
        now = self.director.seconds
        near = [
            (runner, wait)
            for runner in self.runners
            if (wait := runner.wait) and now < wait.due(now) <= now + self._slack
        ]
        if not near:
            return False
        pick = self.director.choose(
            len(near) + 1, lambda at: f"the loop is slower than {near[at - 1][1]}", rare=True
        )
        if pick:
            runner, wait = near[pick - 1]
            self._slack -= wait.deadline - now
            self.director.block_until(wait.deadline)
            runner.resume()
        return bool(pick)

    def take_posts(self) -> None:
        while self.posts:
            self.posts.popleft()()

    def next_deadline(self) -> float:
        """When the next thread can go on, of those that the director has not been offered."""
        now, deadline = self.director.seconds, math.inf
        for runner in self.runners:
            if runner.delay is None and (wait := runner.wait):
                deadline = min(deadline, wait.due(now))
        return deadline

    def next_timeout(self) -> float:
        return min((wait.deadline for wait in self.waits() if wait.is_timeout()), default=math.inf)

    def waits(self) -> list[Wait]:
        return [wait for runner in (self._home, *self.runners) if (wait := runner.wait)]

    def await_outside(
        self, deadline: float, next_timeout: Callable[[], float], woken: Callable[[], bool]
    ) -> bool:
        """Nothing in step can go on. Returns whether something else has changed that."""
        if not self.runners and threading.active_count() == 1 + len(self.idle):
            return bool(self.posts) or woken()

        def changed() -> bool:
            self._beats += 1
            if self._interrupt is not None:
                raise self._interrupt
            return bool(self.posts or self._ready() or woken())

        with self.aside():
            in_step = {runner.thread for runner in self.runners if runner.wait} | {*self.idle}
            left = deadline - self.director.seconds
            # While a call is at work, no timeout comes sooner than it really would.
            is_for_a_sleep = left < math.inf and next_timeout() == math.inf
            patience = min(left, PATIENCE) if is_for_a_sleep else left
            return self._outsiders.wait(in_step, changed, self.is_at_work, patience)

    def dismiss(self) -> None:
        """The run is over, and threads that outlive it go on by themselves."""
        self._local.runner = None
        for runner in self.runners:
            wait, thread = runner.wait, runner.thread
            # What would have ended its wait has failed, and it would keep Python from exiting.
            if self._interrupt or (self.director.error and wait and not wait.is_over()):
                runner.doomed = runner.is_call or not (thread and thread.daemon)
            runner.set_free()
        self.retire_idle()

    def retire_idle(self) -> None:
        with self.aside():
            while self.idle:
                self.idle.pop().retire()

    def is_at_work(self) -> bool:
        return any(runner.is_call and runner.is_running() for runner in self.runners)

    def _gather(self) -> dict[Runner, Wait]:
        """Wait until no thread runs, and return those that could go on."""
        self._beats += 1
        while True:
            if self.posts or not all(map(_has_stopped, self.runners)):
                with self.aside():
                    self._await_all()
            if self._interrupt is not None:
                raise self._interrupt
            ready, now = self._ready(), self.director.seconds
            unasked = None
            for runner, wait in ready.items():
                if now < runner.ready_at:
                    runner.ready_at = now
                if not (wait.what or unasked):
                    unasked = runner
            if unasked is None:
                return ready
            unasked.resume()

    def _await_all(self) -> None:
        for runner in self.runners:
            if runner.wait is None:
                self._await(runner)
        for runner in [runner for runner in self.runners if runner.ended]:
            self._withdraw(runner)
            self.runners.remove(runner)
        self.take_posts()

    def _await(self, runner: Runner) -> None:
        self._beats += 1
        for _ in runner.await_stop():
            self._beats += 1

    def _ready(self) -> dict[Runner, Wait]:
        now = self.director.seconds
        return {each: wait for each in self.runners if (wait := each.wait) and wait.due(now) <= now}

    def _withdraw(self, runner: Runner) -> None:
        if runner.delay is not None:
            self.director.withdraw(runner.delay)
            runner.delay = None

    def _take_step(self, runner: Runner) -> None:
        runner.delay = None
        if runner.wait and runner.wait.due(self.director.seconds) <= self.director.seconds:
            runner.resume()
            with self.aside():
                self._await(runner)
        self.settle()

    def _hold_up(self, wait: Wait) -> None:
        """The loop's thread waits in the middle of a step, and so only other threads can go on."""
        director, busy_since = self.director, self.director.seconds
        self._home.wait = wait
        try:
            while True:
                ready, now = self._gather(), director.seconds
                options: list[tuple[str, Callable[[], None] | None]] = [
                    (str(each), functools.partial(self._cut_in, runner))
                    for runner, each in ready.items()
                ]
                dues = [each.due(now) for each in self.waits()]
                later = min((due for due in dues if due > now), default=math.inf)
                if wait.due(now) <= now:
                    if self.slow_the_loop():
                        continue
                    place = 0 if wait.is_over() else len(options)
                    options.insert(place, ("the loop's thread going on", None))
                elif not ready:
                    busy_since = self._pass_time(wait, later)
                    continue
                elif later <= busy_since + min(runner.slack for runner in ready):
                    advance = functools.partial(director.block_until, later)
                    options.append((f"the clock reaching {later:g} s", advance))
                names, actions = zip(*options, strict=True)
                action = actions[director.choose(len(names), names.__getitem__)]
                if action is None:
                    return
                action()
        finally:
            self._home.wait = None

    def _cut_in(self, runner: Runner) -> None:
        self._withdraw(runner)
        runner.resume()

    def _pass_time(self, wait: Wait, deadline: float) -> float:
        if not self.await_outside(deadline, self.next_timeout, wait.is_over):
            if deadline == math.inf:
                self.director.give_up("The program can go no further. It blocks its own loop.")
                raise Abandoned
            self.director.block_until(deadline)
        return self.director.seconds


def _first_wait(runner: Runner, at_once: bool = False) -> Wait:
    what = "" if at_once else f"the body of {runner.name}() on a thread"
    return Wait(what, runner.site, lambda: not runner.queued)
