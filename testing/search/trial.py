"""One run in which a policy chooses every step."""

import contextlib
import functools
import math
import operator
import zlib
from collections.abc import Callable

import attrs

from millstream.base.sites import Site
from millstream.memory.core import Strand
from millstream.scheduler.backends.kinds import Backend
from millstream.scheduler.backends.simulator.world import Fault, Move
from millstream.scheduler.options import MAX_TASKS, Options
from millstream.streams.engine.core import Node
from millstream.streams.engine.engine import Engine
from millstream.testing.loops.protocol import LAG, Chance, Delay, Turn
from millstream.testing.report.story import Story
from millstream.testing.run.audit import Audit, leak
from millstream.testing.run.footprints import Footprints
from millstream.testing.run.garbage import collecting_only_on_demand
from millstream.testing.run.stage import Program, Stage, leaves
from millstream.testing.search.choices import Choices
from millstream.testing.search.clock import POLLING, Clock
from millstream.testing.search.exhaustive import Exhaustive
from millstream.testing.search.incidents import Incidents
from millstream.testing.search.policies import Policy
from millstream.testing.search.schedules import Schedule
from millstream.testing.steps import (
    CLOCK,
    LOOP,
    CallbackStep,
    DelayStep,
    DeviceStep,
    Lineup,
    Step,
    TaskStep,
    TimerStep,
)

_STEP_NS = 1000  # Each step takes a little of the devices' time, so that a trace shows the order.
# A program that polls would never end if a policy always favoured it. So the step that has waited
# longest goes after so many turns of async tasks in a row, and now and then in any case.
_MOST_TURNS = 32
_FAIR_EVERY = 1000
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
        self.version = schedule.version
        super().__init__(schedule.loop, schedule.ordering)
        self.jitter = schedule.jitter
        self.like_cpu = schedule.like_cpu
        self.met_delays = schedule.delays
        self.steps = 0
        self.choices = Choices(policy, schedule.answers, story)
        self.incidents = Incidents(self, schedule.incidents, self._tell, faults)
        self.clock = Clock(self, self._awaits_peers, schedule)
        self._schedule = schedule
        self._signatures: list[int] = []  # Of the steps, and of the rare options that were taken.
        self._story = story
        self._limit = schedule.max_steps
        self._audit = Audit()
        self._lost: BaseException | None = None
        self._lineup = Lineup()
        self._actors: dict[Strand, int] = {}
        self._actor = CLOCK  # That of the latest step.
        # Trio runs all the tasks of a batch before any that becomes ready meanwhile.
        self._batch = 0
        self._batch_begun = False
        self._next_batch: list[Step] = []
        self._turns = 0
        self._footprints: Footprints | None = None
        if isinstance(policy, Exhaustive) and policy.reduce:
            self._footprints = Footprints(self.loop, isolated_ranks=isolated_ranks)

    @property
    def fingerprint(self) -> int:
        fingerprint = 0
        for signature in self._signatures:
            fingerprint = (fingerprint * 1_000_003 + signature + 1) % 268_435_399
        return fingerprint

    @property
    def taken(self) -> Schedule:
        """The schedule that repeats this run."""
        return attrs.evolve(
            self._schedule,
            incidents=self._schedule.incidents - self.incidents.pending,
            delays=self.met_delays,
            choices=self.choices.positions,
            answers=self.choices.answers,
            fingerprint=self.fingerprint,
        )

    def run(self, program: Program, *, quiet: bool = True) -> "Trial":
        listening = self._audit.listening(quiet=quiet)
        with self.surrounding(program), self._as_it_was(), collecting_only_on_demand(), listening:
            self.perform(program)
        if self.error is None:
            self.error = self._lost = self._audit.lost()
        return self

    def _as_it_was(self) -> contextlib.AbstractContextManager[None]:
        if self.version >= 4:
            return contextlib.nullcontext()
        from millstream.testing.run.version3 import old_ops  # It is slow to import.

        return old_ops.by(True, self.loop.has_this_thread)

    @property
    def failed(self) -> bool:
        """Whether it ended in an error, other than by passing on a fault that it was dealt."""
        return self._lost is not None or not all(map(self.incidents.explains, leaves(self.error)))

    def now(self) -> int:
        return round(self.seconds * 1e9) + self.steps * _STEP_NS

    def opened(self, engine: Engine) -> None:
        super().opened(engine)
        engine.attach(self._audit)
        if self.version < 4:
            from millstream.testing.run.version3 import OldProcesses  # It is slow to import.

            engine.attach(OldProcesses())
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
        self._actor = CLOCK
        self.clock.busy_since = None
        if self.version >= 4:  # Tasks that all wait are not polling.
            self._turns = 0
        self.block_until(seconds)

    def block_until(self, deadline: float) -> None:
        if self._footprints is not None:
            self._footprints.saw_everything()
        self._reach(deadline)
        self.steps += 1
        if self.steps > self._limit:
            self._overrun()

    # What can happen.

    def offer(self, move: Move, delay: int) -> None:
        node = move.node
        # A stream's issuing runs ahead of its completions, and so is an actor apart.
        actor = self._actors.get(node.strand)
        if actor is None:
            actor = self._actors[node.strand] = 2 * len(self._actors) + 2
        step = DeviceStep(actor + (move.phase == "complete"), (0, node.id), move)
        self._lineup.add(step, self.steps)

    def add_callbacks(self, call: Callable[[], None]) -> None:
        self._lineup.add(CallbackStep(LOOP, (1, 0), call), self.steps)

    def add_task(self, turn: Turn) -> None:
        step = TaskStep(self.loop, turn)
        if self._batch_begun:
            self._next_batch.append(step)
        else:
            self._batch += 1
            self._lineup.add(step, self.steps)

    def add_delay(self, delay: Delay) -> None:
        self.met_delays = True
        self._lineup.add(self.clock.add(delay), self.steps)

    def add_short_timeout(self, deadline: float, is_set: Callable[[], bool]) -> None:
        self.clock.stalls.add(deadline, is_set)

    def withdraw(self, delay: Delay) -> None:
        if self.clock.stalls.timeouts and delay.kind == "pause":
            self.clock.stalls.pause_ended(delay.at_most)
        if delay in self.clock.delays:
            self._lineup.remove(self.clock.remove(delay))

    def has_steps(self) -> bool:
        return bool(self._lineup.steps)

    # What does happen.

    def take_steps(self) -> Turn | None:
        steps, footprints = self._lineup.steps, self._footprints
        while True:
            if self._chores:
                self.do_chores()
            if not steps:
                return None
            step = self._pick(steps)
            subject = step.subject
            self._actor = signature = step.actor
            self.steps += 1
            if footprints is not None and not self.stopping:
                footprints.begin(step, self.steps)
            if self.steps > self._limit:
                self._overrun()
            if type(step) is DeviceStep:
                signature += _checksum(subject.node.label.name)
            if not self.stopping:
                self._signatures.append(signature)

            if type(step) is TaskStep:
                self._turns += step.opens_round
                self._begin_turn()
                return subject
            self._turns, kind = 0, type(step)
            if kind is TimerStep:
                self._reach(subject)
                return None
            was_waiting = not self._batch
            if kind is DeviceStep:
                if self.incidents.deals_faults:
                    self.incidents.perhaps_cancel(subject)
                subject.action(subject.node)
            elif kind is DelayStep:
                self.clock.remove(subject)
                subject.end()
            else:
                subject()
            if self.version >= 4:
                self.loop.settle()
                if was_waiting and self._batch:
                    self._actor = CLOCK
                    self._wait_until(self.clock.woken_by(step))

    def _reach(self, deadline: float) -> None:
        self.clock.reaches(deadline)
        super().advance_to(deadline)

    def _wait_until(self, seconds: float) -> None:
        """Move the clock within a step."""
        if seconds > self.seconds:
            self.seconds = seconds
            if self._footprints is not None:
                self._footprints.saw_everything()

    def _end_step(self) -> None:
        if self._footprints is not None:
            near = self.loop.next_deadline() <= self.seconds + LAG
            self._footprints.end(timer_is_near=near, has_delays=bool(self.clock.delays))

    def _pick(self, steps: list[Step]) -> Step:
        """Take the next step out of the lineup, unless it is the clock's."""
        clock, batch, offered = self.clock, self._batch, steps
        if len(steps) == batch + clock.waits:
            clock.busy_since = None
        elif clock.busy_since is None:
            clock.busy_since = self.seconds
        if not batch:
            if timer := clock.while_waiting():
                offered = [*steps, timer]
        elif self.loop.opens_round and (deadline := self.loop.next_deadline()) < math.inf:
            self._actor = LOOP
            if not self._batch_begun and (timer := clock.between_rounds(deadline)):
                offered = [timer]
        if self._footprints is not None:
            self._end_step()
        if self._turns >= _MOST_TURNS or self.steps % _FAIR_EVERY == _FAIR_EVERY - 1:
            offered = self._made_fair(offered)
        position = 0
        if (len(offered) > 1 or self.choices.hears_every_step) and not self.stopping:
            position = self.choices.of_step(self.steps + 1, offered)
        if offered is steps:
            return self._lineup.take(position)
        step = offered[position]
        if type(step) is TimerStep:
            return step
        return self._lineup.take(position) if len(offered) > 1 else self._lineup.remove(step)

    def _made_fair(self, offered: list[Step]) -> list[Step]:
        """What is left on offer once a step, or a timer, may have waited for too long."""
        clock, batch = self.clock, self._batch
        if type(offered[0]) is TimerStep:
            return offered
        is_spinning = self._turns >= _MOST_TURNS and clock.busy_since is not None
        if is_spinning or self.steps % _FAIR_EVERY == _FAIR_EVERY - 1:
            return [min(self._lineup.steps, key=_since)]
        if self._turns >= POLLING * batch > 0 and (timer := clock.for_pollers(self._turns, batch)):
            return [timer]
        return offered

    def choose(
        self,
        count: int,
        describe: Callable[[int], str],
        *,
        rare: bool = False,
        chance: Chance | None = None,
    ) -> int:
        if count < 2 or self.version < 4 or self.stopping or not self.steps:
            return 0
        try:
            answer = self.choices.of_option(self._actor, count, describe, rare, chance)
        except Exception as error:  # The policy's, which the program must not get to handle.
            self.stop(error)
            return 0
        if answer and rare:  # Any other that matters shows in the steps.
            self._signatures.append(answer)
            self.clock.stalls.interrupted()
        if answer and self._footprints is not None:
            self._footprints.saw_everything()
        if answer and self._story is not None:
            self._tell(describe(answer))
        return answer

    def _awaits_peers(self) -> bool:
        nodes = (node for engine in self._engines for node in engine.unfinished())
        return any((work := node.work) and work.needs_peers() for node in nodes)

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
        self.incidents.perhaps_collect()

    # Faults.

    def strikes(self, kind: Fault, what: str) -> bool:
        return self.incidents.strikes(kind, lambda: what)

    def dealt(self, error: BaseException) -> None:
        self.incidents.deal(error)

    def fault(self, node: Node) -> BaseException | None:
        return self.incidents.perhaps_fail(node) if self.incidents.deals_faults else None

    def allocating(self, site: Site) -> None:
        if self.incidents.deals_faults:
            self.incidents.perhaps_refuse_memory(site)

    def _tell(self, incident: str) -> None:
        if self._story is not None:
            self._story.happened(self.steps, incident)


@functools.lru_cache(maxsize=1024)
def _checksum(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))
