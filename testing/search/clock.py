"""How far the clock of a run may move, and when.

Time passes while the loop waits for something, and that may end just short of the next deadline.
The timer then goes off before any of the loop's later rounds, which is how a timeout comes to land
at a checkpoint, or beside a result. A wait may also end so that a timer which is set afterwards
goes off just beside an older one. The program's own code takes no time, except in a stall.
"""

import math
from collections.abc import Callable

from millstream.testing.loops.protocol import BRINK, LAG, Delay
from millstream.testing.run.stage import Stage
from millstream.testing.search.schedules import Schedule
from millstream.testing.search.stalls import Stalls
from millstream.testing.steps import DelayStep, Step, TimerStep

POLLING = 1000
"""After so many rounds with nothing else going on, async tasks must be polling for a timer."""

_FAR = 1e18


class Clock:
    """Keeps the delays that are under way. Only the stage sets the time."""

    def __init__(self, stage: Stage, awaits_peers: Callable[[], bool], schedule: Schedule) -> None:
        self.delays: dict[Delay, DelayStep] = {}
        self.waits = 0  # How many of those keep nothing busy.
        # Since when devices or threads have had work to do. The trial sets it before each step.
        self.busy_since: float | None = None
        self.stalls = Stalls(stage)
        self.leads: set[int] = set()  # Those that another run could try. See `Schedule.lead`.
        self._stage = stage
        self._loop = stage.loop
        self._awaits_peers = awaits_peers
        self._most_polls = schedule.max_steps // 8
        self._limits: dict[Delay, float] = {}  # When those with a bound must have ended.
        self._step: TimerStep | None = None
        self._until = 0.0  # How long the loop's present wait may last, if that matters.
        self.lead = schedule.lead / 1e9
        # The deadline that was next when the latest waits ended, and for each of those waits, when
        # it ended and when it could have.
        self._anchor = 0.0
        self._ends: dict[float, float] = {}
        self._slow: bool | None = None  # Whether pauses that have a bound last as long as they may.

    def add(self, delay: Delay) -> DelayStep:
        step = self.delays[delay] = DelayStep(delay, self._stage.seconds)
        self.waits += delay.kind != "thread"
        if delay.at_most < math.inf:
            lost = 0.0
            if delay.kind == "pause":
                self.stalls.note_bound()
                lost = self.stalls.seconds  # A timeout around it may have lost that already.
            self._limits[delay] = step.began + max(delay.at_most - lost, 0)
        return step

    def remove(self, delay: Delay) -> DelayStep:
        self.waits -= delay.kind != "thread"
        self._limits.pop(delay, None)
        return self.delays.pop(delay)

    # The timer that may go off.

    def while_waiting(self) -> TimerStep | None:
        """One that may overtake the steps on offer, none of which is the loop's."""
        deadline = self._loop.next_deadline()
        if deadline == math.inf and not self._limits:
            self._until = 0.0
            return None
        self._until = self._latest(deadline)
        return self._timer(deadline) if deadline <= self._until else None

    def between_rounds(self, deadline: float) -> TimerStep | None:
        """One that the schedule has go off before the loop's next round."""
        stage = self._stage
        if 0 < deadline - stage.seconds <= 2 * BRINK:
            goes_off = stage.choose(2, lambda _: _describe(deadline), rare=True)
            return self._timer(deadline) if goes_off else None
        if self.stalls.timeouts and (until := self.stalls.perhaps_stall(_describe)):
            return self._timer(until)
        return None

    def for_pollers(self, turns: int, tasks: int) -> TimerStep | None:
        """One for tasks that have long had only each other for company."""
        seconds, loop, deadline = self._stage.seconds, self._loop, self._loop.next_deadline()
        # They may only have much to do, which must not trip a generous timeout.
        if (
            self._stage.version >= 4
            and turns < self._most_polls
            and deadline - seconds > LAG * (turns // tasks) / POLLING
            and loop.next_timeout() < math.inf
        ):
            return None
        return self._timer(deadline) if deadline <= self._bound() else None

    def _timer(self, deadline: float) -> TimerStep:
        if self._step is None or self._step.subject != deadline:
            self._step = TimerStep(deadline)
        return self._step

    def _bound(self) -> float:
        return min(self._limits.values(), default=_FAR)

    def _latest(self, deadline: float) -> float:
        """How far the clock may go while the steps on offer wait."""
        latest = min(self._bound(), _FAR if self.busy_since is None else self.busy_since + LAG)
        if self.waits and deadline <= latest:
            # A test that sleeps in place of I/O must not trip over a generous timeout, nor any
            # program over the one that collectives have.
            is_timed = self._stage.jitter and self._loop.next_timeout() < math.inf
            kinds = {"sleep", "pause"} if self._awaits_peers() else {"sleep"} if is_timed else ()
            for delay, step in self.delays.items():
                if delay.kind in kinds:
                    return min(latest, step.began + LAG)
        return latest

    # How long the loop has waited.

    def woken_by(self, step: Step) -> float:
        """What the clock shows, now that a step which `while_waiting` saw has given it a turn."""
        stage, now = self._stage, self._stage.seconds
        if self._until <= now:
            return now
        deadline = self._loop.next_deadline()
        latest = min(self._until, deadline) - BRINK
        is_pause = type(step) is DelayStep and step.subject.kind == "pause"
        if latest - now <= BRINK:
            return now
        if is_pause and step.subject.at_most < math.inf:
            # Only if they take their time can several in a row outlast a timeout.
            if self._slow is None:
                self._slow = bool(stage.choose(2, lambda _: "pauses last as long as they may"))
            if self._slow:
                return latest
        if deadline == math.inf:
            return now
        if deadline != self._anchor:
            self._anchor, self._ends = deadline, {}
        self._ends[now] = latest
        times = [deadline - BRINK] if deadline <= self._until else []
        if self.lead:
            times += (deadline - self.lead + margin for margin in (-BRINK, BRINK))
        if not (times := [each for each in times if now < each <= latest]):
            return now
        is_timed = self._loop.next_timeout() < math.inf
        # A sleep that overruns can end before any round as it is.
        if stage.jitter and not is_timed:
            return now
        times.insert(0, now)

        def describe(answer: int) -> str:
            return f"the loop has waited until {times[answer]:.9g} s for {step}"

        # Rare without timeouts, since a task gets far ahead only if many sleeps in a row end first.
        return times[stage.choose(len(times), describe, rare=not is_timed)]

    def reaches(self, deadline: float) -> None:
        """A timer goes off. Had a wait before it been longer, it could have met an older timer."""
        if deadline >= self._anchor:
            self._ends = {}
        elif self._ends and self._loop.next_timeout() <= self._anchor:
            for end, latest in self._ends.items():
                if self._anchor - (deadline - end) <= latest + 2 * BRINK:
                    self.leads.add(round((deadline - end) * 1e9))


def _describe(deadline: float) -> str:
    return f"the clock reaches {deadline:.9g} s while the loop is busy"
