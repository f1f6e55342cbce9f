"""One run in which a policy chooses every step."""

import collections
import functools
import gc
import operator
import zlib
from collections.abc import Callable, Iterator

import attrs

from millstream.base.contexts import bracket
from millstream.base.errors import OutOfMemoryError, UsageError
from millstream.base.sites import Site, quote
from millstream.memory.core import Strand
from millstream.scheduler.backends.kinds import Backend
from millstream.scheduler.backends.simulator.world import Move
from millstream.scheduler.options import MAX_TASKS, Options
from millstream.streams.checks import deadlock
from millstream.streams.engine.core import Node
from millstream.streams.engine.engine import Engine
from millstream.testing.errors import InjectedFault
from millstream.testing.loops.protocol import Delay, Fault, Turn
from millstream.testing.report.story import Story
from millstream.testing.run.audit import ECHOES, Audit, leak
from millstream.testing.run.footprints import Footprints
from millstream.testing.run.stage import Program, Stage, leaves
from millstream.testing.search.exhaustive import Exhaustive
from millstream.testing.search.policies import Policy
from millstream.testing.search.schedules import IncidentKind, Schedule
from millstream.testing.steps import (
    CallbackStep,
    DelayStep,
    DeviceStep,
    Lineup,
    Option,
    Place,
    Question,
    Step,
    TaskStep,
    TimerStep,
)

LAG = 0.25
"""How far, in seconds, the clock may get ahead of devices and threads that have work to do.

Without any lag no timeout could beat a task. Without a bound every timeout could, however generous.
"""

_STEP_NS = 1000  # Each step takes a little of the devices' time, so that a trace shows the order.
# A program that polls would never end if a policy always favoured it. So the step that has waited
# longest goes after so many turns of async tasks in a row, and now and then in any case.
_MOST_TURNS = 32
_FAIR_EVERY = 1000
_FAR = 1e18
_CALLBACKS, _TIMER = 0, 1  # As actors. Streams have the numbers above, and tasks those below.
_since = operator.attrgetter("_since")


class Trial(Stage):
    """Takes the incidents and options from `schedule`, and the choices from `policy`.

    With `faults`, it counts the chances for them even if the schedule has none.
    """

    def __init__(
        self,
        schedule: Schedule,
        policy: Policy,
        story: Story | None = None,
        *,
        faults: bool = False,
        isolated_ranks: bool = False,
    ) -> None:
        super().__init__(schedule.loop, schedule.ordering)
        self.version = schedule.version
        self.jitter = schedule.jitter
        self._actor = 0
        self.like_cpu = schedule.like_cpu
        self._deals_faults = faults or any(kind != "collect" for kind, _ in schedule.incidents)
        self.steps = 0
        self.forks = 0  # The steps at which there was a choice.
        self.chances = collections.Counter[IncidentKind]()
        self._schedule = schedule
        self._policy = policy
        self._story = story
        self._limit = schedule.max_steps
        self._choices: dict[int, int] = {}
        self._answers: dict[Place, int] = {}
        self._asked = collections.Counter[int]()
        self._incidents = set(schedule.incidents)  # Those yet to happen.
        self.fingerprint = 0
        self._audit = Audit()
        self._lost: BaseException | None = None
        self._injected: list[BaseException | None] = []  # None for a cancellation.
        self._lineup = Lineup()
        self._actors: dict[Strand, int] = {}
        self._delays: dict[Delay, DelayStep] = {}
        self._waits = 0  # How many of those are pauses and sleeps, which keep nothing busy.
        self.met_delays = schedule.delays
        self._clock_step: Step | None = None
        # Trio runs all the tasks of a batch before any that becomes ready meanwhile.
        self._batch = 0
        self._batch_begun = False
        self._next_batch: list[Step] = []
        self._turns = 0
        self._busy_since: float | None = None
        self._footprints: Footprints | None = None
        if isinstance(policy, Exhaustive) and policy.reduce:
            self._footprints = Footprints(self.loop, isolated_ranks=isolated_ranks)

    @property
    def taken(self) -> Schedule:
        """The schedule that repeats this run."""
        return attrs.evolve(
            self._schedule,
            incidents=self._schedule.incidents - self._incidents,
            delays=self.met_delays,
            choices=self._choices,
            answers=self._answers,
            fingerprint=self.fingerprint,
        )

    def run(self, program: Program, *, quiet: bool = True) -> "Trial":
        with _collecting_only_on_demand(), self._audit.listening(quiet=quiet):
            self.perform(program)
        if self.error is None:
            self.error = self._lost = self._audit.lost()
        return self

    @property
    def failed(self) -> bool:
        """Whether it ended in an error, other than by passing on a fault that it was dealt."""
        return not all(map(self._is_dealt, leaves(self.error)))

    def _is_dealt(self, error: BaseException | None) -> bool:
        if not self._injected or error is None or error is self._lost:
            return False
        dealt = any(error is each for each in self._injected)
        return dealt or isinstance(error, ECHOES) or self._is_dealt(error.__cause__)

    def now(self) -> int:
        return round(self.seconds * 1e9) + self.steps * _STEP_NS

    def opened(self, engine: Engine) -> None:
        super().opened(engine)
        engine.attach(self._audit)
        if self._footprints is not None:
            self._footprints.opened(engine)

    def _open_backend(self, options: Options) -> Backend:
        # At a limit, what a submit or an allocation does depends on which tasks have ended.
        if self._footprints and (options.memory_limit or options.max_tasks != MAX_TASKS):
            self._footprints.be_wary()
        return super()._open_backend(options)

    def returned(self) -> None:
        remedy = "Await them, or open the device with `async with`, which waits for them."
        if not self.failed and (error := leak(self._engines, "The program", remedy)):
            self.error = error
        if self._footprints is not None and any(engine.is_open for engine in self._engines):
            self._footprints.saw_everything()
        self._end_step()

    def stop(self, error: BaseException) -> None:
        self._end_step()
        super().stop(error)

    def advance_to(self, seconds: float) -> None:
        self._end_step()
        if self._footprints is not None:
            self._footprints.time_passes()
        self.seconds = seconds
        self.steps += 1
        if self.steps > self._limit:
            self._overrun()

    # What can happen.

    def offer(self, move: Move, delay: int) -> None:
        node = move.node
        # A stream's issuing runs ahead of its completions, and so is an actor apart.
        actor = self._actors.setdefault(node.strand, 2 * len(self._actors) + 2)
        step = DeviceStep(actor + (move.phase == "complete"), (0, node.id), move)
        self._lineup.add(step, self.steps)

    def add_callbacks(self, call: Callable[[], None]) -> None:
        self._lineup.add(CallbackStep(_CALLBACKS, (1, 0), call), self.steps)

    def add_task(self, turn: Turn) -> None:
        step = TaskStep(self.loop, turn)
        if self._batch_begun:
            self._next_batch.append(step)
        else:
            self._batch += 1
            self._lineup.add(step, self.steps)

    def add_delay(self, delay: Delay) -> None:
        step = self._delays[delay] = DelayStep(delay, self.seconds)
        self._waits += delay.kind != "thread"
        self.met_delays = True
        self._lineup.add(step, self.steps)

    def withdraw(self, delay: Delay) -> None:
        if delay in self._delays:
            self._lineup.remove(self._forget(delay))

    def _forget(self, delay: Delay) -> Step:
        self._waits -= delay.kind != "thread"
        return self._delays.pop(delay)

    def has_steps(self) -> bool:
        return bool(self._lineup.steps)

    # What does happen.

    def take_steps(self) -> Turn | None:
        steps = self._lineup.steps
        while True:
            if self._chores:
                self.do_chores()
            if not steps:
                return None
            if self._footprints is not None:
                self._end_step()
            step = self._pick(steps)
            subject, signature = step.subject, step.actor
            self._actor = signature
            self.steps += 1
            if self._footprints is not None and not self.stopping:
                self._footprints.begin(step, self.steps)
            if self.steps > self._limit:
                self._overrun()
            if type(step) is DeviceStep:
                signature += _checksum(subject.node.label.name)
            if not self.stopping:
                self.fingerprint = (self.fingerprint * 1_000_003 + signature + 1) % 268_435_399

            if type(step) is TaskStep:
                self._turns += step.opens_round
                self._begin_turn()
                return subject
            self._turns = 0
            if type(step) is DeviceStep:
                if self._deals_faults:
                    self._perhaps_cancel(subject)
                subject.action(subject.node)
            elif type(step) is CallbackStep:
                subject()
            elif type(step) is DelayStep:
                self._forget(subject)
                subject.end()
            else:
                self.seconds = max(self.seconds, subject)
                return None

    def _end_step(self) -> None:
        if self._footprints is not None:
            near = self.loop.next_deadline() <= self.seconds + LAG
            self._footprints.end(timer_is_near=near, has_delays=bool(self._delays))

    def _pick(self, steps: list[Step]) -> Step:
        lineup = self._lineup
        if len(steps) == self._batch + self._waits:
            self._busy_since = None
        elif self._busy_since is None:
            self._busy_since = self.seconds

        spinning = self._turns >= _MOST_TURNS and self._busy_since is not None
        if spinning or self.steps % _FAIR_EVERY == _FAIR_EVERY - 1:
            oldest = min(steps, key=_since)
            self._ask([oldest])
            lineup.remove(oldest)
            return oldest
        if not self._batch:
            if timer := self._timer(self._latest()):
                position = self._ask([*steps, timer])
                return timer if position == len(steps) else lineup.take(position)
        # Async tasks that have long had only each other for company must be polling for a timer.
        elif self._turns >= _FAIR_EVERY * self._batch and (timer := self._timer(_FAR)):
            self._ask([timer])
            return timer
        return lineup.take(self._ask(steps))

    def _timer(self, latest: float) -> Step | None:
        deadline = self.loop.next_deadline()
        if deadline > latest:
            return None
        if self._clock_step is None or self._clock_step.subject != deadline:
            self._clock_step = TimerStep(_TIMER, (3, 0), deadline)
        return self._clock_step

    def _latest(self) -> float:
        """How far the clock may go while the steps on offer wait."""
        latest = _FAR if self._busy_since is None else self._busy_since + LAG
        for delay, step in self._delays.items():
            latest = min(latest, step.began + delay.at_most)
        if self._waits and self.loop.next_deadline() <= latest:
            # A test that sleeps in place of I/O must not trip over a generous timeout, nor any
            # program over the one that collectives have.
            kinds = {"sleep"} if self.jitter and self.loop.has_timeout() else set()
            if any(map(_awaits_peers, self._engines)):
                kinds = {"sleep", "pause"}
            for delay, step in self._delays.items():
                if delay.kind in kinds:
                    return min(latest, step.began + LAG)
        return latest

    def _ask(self, steps: list[Step]) -> int:
        if self.stopping:
            return 0
        position = self._policy.choose(steps)
        count = len(steps)
        if position not in range(count):
            raise UsageError(f"choose() must return a position among {count} steps: {position!r}.")
        if type(steps[0]) is Option:
            return position
        if count > 1:
            if position:
                self._choices[self.forks] = position
            self.forks += 1
        if self._story is not None:
            self._story.chose(self.steps + 1, steps, position)
        return position

    def choose(self, count: int, describe: Callable[[int], str], *, rare: bool = False) -> int:
        if count < 2 or self.version < 4 or self.stopping or not self.steps:
            return 0
        if self._footprints is not None:
            self._footprints.saw_everything()
        question = Question((self._actor, self._asked[self._actor]), describe, rare)
        self._asked[self._actor] += 1
        answer = self._ask([Option(question, each) for each in range(count)])
        self.fingerprint = (self.fingerprint * 1_000_003 + answer + 1) % 268_435_399
        if answer:
            self._answers[question.place] = answer
            self._tell(describe(answer))
        return answer

    def _overrun(self) -> None:
        self._limit += self._schedule.max_steps
        self.give_up(
            f"The program has not ended after {self._schedule.max_steps:,} steps. If it is only "
            "long, raise max_steps."
        )

    def _begin_turn(self) -> None:
        self._batch -= 1
        self._batch_begun = self._batch > 0
        if not self._batch and self._next_batch:
            waiting, self._next_batch = self._next_batch, []
            self._batch = len(waiting)
            for each in waiting:
                self._lineup.add(each, self.steps)
        if self._happens("collect"):
            self._tell("collect garbage")
            gc.collect()

    # Incidents.

    def _happens(self, kind: IncidentKind) -> bool:
        ordinal = self.chances[kind]
        self.chances[kind] = ordinal + 1
        if self.stopping or (kind, ordinal) not in self._incidents:
            return False
        self._incidents.remove((kind, ordinal))  # type: ignore[arg-type]
        return True

    def strikes(self, kind: Fault, what: str) -> bool:
        if struck := self._deals_faults and self._happens(kind):
            self._tell(what)
            self._injected.append(None)
        return struck

    def dealt(self, error: BaseException) -> None:
        self._injected.append(error)

    def _perhaps_cancel(self, move: Move) -> None:
        node = move.node
        if move.phase in ("issue", "start") and _is_victim(node) and self._happens("cancel"):
            self._tell(f"cancel {deadlock.name(node)}")
            self._injected.append(None)
            node.engine.cancel(node)

    def fault(self, node: Node) -> BaseException | None:
        if not (self._deals_faults and _is_victim(node) and self._happens("fail")):
            return None
        self._tell(f"fail {deadlock.name(node)}")
        self._injected.append(InjectedFault(f"explore() made {node} fail."))
        return self._injected[-1]

    def allocating(self, site: Site) -> None:
        if self._deals_faults and self._happens("memory"):
            self._tell(f"refuse memory to {quote(site)}")
            error = OutOfMemoryError("explore() made this allocation find no memory.")
            self._injected.append(error)
            raise error

    def _tell(self, incident: str) -> None:
        if self._story is not None:
            self._story.happened(self.steps, incident)


def _awaits_peers(engine: Engine) -> bool:
    return any((work := node.work) and work.needs_peers() for node in engine.unfinished())


def _is_victim(node: Node) -> bool:
    """Whether it is a task that the program submitted, and so could fail or be cancelled."""
    return node.counted and not (node.done or node.exempt)


@functools.lru_cache(maxsize=1024)
def _checksum(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))


@bracket
def _collecting_only_on_demand() -> Iterator[None]:
    """Within this, a collection happens only when asked for, and sees only the run's objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()
        if was_enabled:
            gc.enable()
