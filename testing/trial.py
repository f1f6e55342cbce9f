"""One run in which a policy chooses every step."""

import collections
import contextlib
import functools
import gc
import operator
import zlib
from collections.abc import Callable, Hashable, Iterator

import attrs
from trio.lowlevel import Task

from millstream.base.errors import OutOfMemoryError, UsageError
from millstream.base.sites import Site, quote
from millstream.scheduler.simulator.world import Move
from millstream.streams import deadlock
from millstream.streams.core import Core
from millstream.streams.node import Node
from millstream.testing.audit import ECHOES, Audit, leak
from millstream.testing.errors import InjectedFault
from millstream.testing.policies import Policy
from millstream.testing.schedules import IncidentKind, Schedule
from millstream.testing.stage import Program, Stage, leaves
from millstream.testing.steps import CallbackStep, DeviceStep, Lineup, Step, TaskStep, TimerStep
from millstream.testing.story import Story

LAG = 0.25
"""How far, in seconds, trio's clock may get ahead of devices that have work to do.

Without any lag no timeout could beat a task. Without a bound every timeout could, however generous.
"""

_STEP_NS = 1000  # Each step takes a little of the devices' time, so that a trace shows the order.
# A program that polls would never end if a policy always favoured it. So the step that has waited
# longest goes after so many turns of async tasks in a row, and now and then in any case.
_MOST_TURNS = 32
_FAIR_EVERY = 1000
_CALLBACKS, _TIMER = 0, 1  # Two actors that every run has.
_since = operator.attrgetter("_since")


class Trial(Stage):
    """Takes the incidents and options from `schedule`, and the choices from `policy`."""

    def __init__(self, schedule: Schedule, policy: Policy, story: Story | None = None) -> None:
        super().__init__(schedule.ordering)
        self.steps = 0
        self.forks = 0  # The steps at which there was a choice.
        self.chances = collections.Counter[IncidentKind]()
        self._schedule = schedule
        self._policy = policy
        self._story = story
        self._limit = schedule.max_steps
        self._choices: dict[int, int] = {}
        self._incidents = set(schedule.incidents)  # Those yet to happen.
        self.fingerprint = 0
        self._audit = Audit()
        self._injected: list[BaseException | None] = []  # None for a cancellation.
        self._lineup = Lineup()
        self._actors: dict[Hashable, int] = {"callbacks": _CALLBACKS, "timer": _TIMER}
        self._task_numbers: dict[Task, int] = {}
        # Trio runs all the tasks of a batch before any that becomes ready meanwhile.
        self._batch = 0
        self._batch_begun = False
        self._next_batch: list[Step] = []
        self._turns = 0
        self._busy_since: float | None = None

    @property
    def taken(self) -> Schedule:
        """The schedule that repeats this run."""
        return attrs.evolve(
            self._schedule,
            incidents=self._schedule.incidents - self._incidents,
            choices=self._choices,
            fingerprint=self.fingerprint,
        )

    def run(self, program: Program, *, quiet: bool = True) -> "Trial":
        with _collecting_only_on_demand(), self._audit.listening(quiet=quiet):
            self.perform(program)
        if self.error is None:
            self.error = self._audit.lost()
        return self

    @property
    def failed(self) -> bool:
        """Whether it ended in an error, other than by passing on a fault that it was dealt."""
        return not all(map(self._is_dealt, leaves(self.error)))

    def _is_dealt(self, error: BaseException | None) -> bool:
        if not self._injected or error is None or error is self._audit.lost():
            return False
        dealt = any(error is each for each in self._injected)
        return dealt or isinstance(error, ECHOES) or self._is_dealt(error.__cause__)

    def now(self) -> int:
        return round(self.seconds * 1e9) + self.steps * _STEP_NS

    def opened(self, core: Core) -> None:
        super().opened(core)
        core.on_failure = self._audit.note

    def returned(self) -> None:
        remedy = "Await them, or open the device with `async with`, which waits for them."
        if not self.failed and (error := leak(self._cores, "The program", remedy)):
            self.error = error

    def advance_to(self, seconds: float) -> None:
        self.seconds = seconds
        self._count_step()

    # What can happen.

    def offer(self, move: Move, delay: int) -> None:
        node = move.node
        # A stream's issuing runs ahead of its completions, and so is an actor apart.
        actor = self._actor((node.lane,) if move.phase == "complete" else node.lane)
        self._add(DeviceStep(actor, (0, node.id), move))

    def add_callbacks(self, call: Callable[[], None]) -> None:
        self._add(CallbackStep(_CALLBACKS, (1, 0), call))

    def add_task(self, task: Task) -> None:
        number = self._task_numbers.setdefault(task, len(self._task_numbers) + 1)
        step = TaskStep(self._actor(task), (2, number), task)
        if self._batch_begun:
            self._next_batch.append(step)
        else:
            self._batch += 1
            self._add(step)

    def _actor(self, key: Hashable) -> int:
        return self._actors.setdefault(key, len(self._actors))

    def _add(self, step: Step) -> None:
        step._since = self.steps
        self._lineup.add(step)

    def has_steps(self) -> bool:
        return bool(self._lineup.steps)

    # What does happen.

    def take_steps(self) -> Task | None:
        while True:
            self.do_chores()
            if not self._lineup.steps:
                return None
            step = self._pick()
            subject = step._subject
            self._count_step()
            if type(step) is TaskStep:
                self._begin_turn(step)
                task: Task = subject
                return task
            self._turns = 0
            if type(step) is DeviceStep:
                self._make(step, subject)
            elif type(step) is CallbackStep:
                self._mix(_CALLBACKS)
                subject()
            else:
                self._mix(_TIMER)
                self.seconds = max(self.seconds, subject)
                return None

    def _pick(self) -> Step:
        lineup = self._lineup
        steps = lineup.steps
        if len(steps) == self._batch:
            self._busy_since = None
        elif self._busy_since is None:
            self._busy_since = self.seconds

        spinning = self._turns >= _MOST_TURNS and self._busy_since is not None
        if spinning or self.steps % _FAIR_EVERY == _FAIR_EVERY - 1:
            oldest = min(steps, key=_since)
            self._ask([oldest])
            lineup.remove(oldest)
            return oldest
        timer = self._timer()
        if timer is None:
            return lineup.take(self._ask(steps))
        if self._batch:
            self._ask([timer])
            return timer
        position = self._ask([*steps, timer])
        return timer if position == len(steps) else lineup.take(position)

    def _timer(self) -> Step | None:
        """The clock's step to the next deadline, if it may come before the others."""
        if self._busy_since is None:
            # Only async tasks are on offer. If they have long been so, they poll for a timer.
            latest = 1e18 if self._turns >= _FAIR_EVERY * self._batch else -1
        else:
            latest = -1 if self._batch else self._busy_since + LAG
        if latest < 0 or (deadline := self._loop.next_deadline()) > latest:
            return None
        return TimerStep(_TIMER, (3, 0), deadline)

    def _ask(self, steps: list[Step]) -> int:
        if self.stopping:
            return 0
        position = self._policy.choose(steps)
        if not (isinstance(position, int) and 0 <= position < len(steps)):
            raise UsageError(f"choose() must return a position among {len(steps)}: {position!r}.")
        if len(steps) > 1:
            if position:
                self._choices[self.forks] = position
            self.forks += 1
        if self._story is not None:
            self._story.chose(self.steps + 1, steps, position)
        return position

    def _count_step(self) -> None:
        self.steps += 1
        if self.steps > self._limit:
            self._limit += self._schedule.max_steps
            self.give_up(
                f"The program has not ended after {self._schedule.max_steps:,} steps. If it is "
                "only long, raise max_steps."
            )

    def _mix(self, value: int) -> None:
        if not self.stopping:
            self.fingerprint = (self.fingerprint * 1_000_003 + value + 1) % 268_435_399

    def _begin_turn(self, step: Step) -> None:
        self._mix(step.actor)
        self._turns += 1
        self._batch -= 1
        self._batch_begun = self._batch > 0
        if not self._batch and self._next_batch:
            waiting, self._next_batch = self._next_batch, []
            self._batch = len(waiting)
            for each in waiting:
                self._add(each)
        if self._happens("collect"):
            self._tell("collect garbage")
            gc.collect()

    def _make(self, step: Step, move: Move) -> None:
        node = move.node
        self._mix(step.actor + _checksum(node.label.name))
        if move.phase in ("issue", "start") and _is_victim(node) and self._happens("cancel"):
            self._tell(f"cancel {deadlock.name(node)}")
            self._injected.append(None)
            node.lane.core.cancel(node)
        move.action(node)

    # Incidents.

    def _happens(self, kind: IncidentKind) -> bool:
        ordinal = self.chances[kind]
        self.chances[kind] = ordinal + 1
        if self.stopping or (kind, ordinal) not in self._incidents:
            return False
        self._incidents.remove((kind, ordinal))  # type: ignore[arg-type]
        return True

    def fault(self, node: Node) -> BaseException | None:
        if not (_is_victim(node) and self._happens("fail")):
            return None
        self._tell(f"fail {deadlock.name(node)}")
        self._injected.append(InjectedFault(f"explore() made {node} fail."))
        return self._injected[-1]

    def allocating(self, site: Site) -> None:
        if self._happens("memory"):
            self._tell(f"refuse memory to {quote(site)}")
            error = OutOfMemoryError("explore() made this allocation find no memory.")
            self._injected.append(error)
            raise error

    def _tell(self, incident: str) -> None:
        if self._story is not None:
            self._story.happened(self.steps, incident)


def _is_victim(node: Node) -> bool:
    """Whether it is a task that the program submitted, and so could fail or be cancelled."""
    return node.work is not None and node.work.is_task and not node.work.exempt


@functools.lru_cache(maxsize=1024)
def _checksum(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))


@contextlib.contextmanager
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
