"""How far the clock of a run may move, and when.

The program's own code takes no time. Time passes while the loop waits for something, and that may
end just short of the next deadline. The timer then goes off before any of the loop's later rounds,
which is how a timeout comes to land at a checkpoint, or beside a result.
"""

import math
from collections.abc import Callable

from millstream.testing.loops.protocol import LAG, Delay
from millstream.testing.run.stage import Stage
from millstream.testing.search.incidents import Incidents
from millstream.testing.steps import DelayStep, TimerStep

STALL = 0.05
"""A timeout as short as this may go off between two rounds, if nothing else takes any time."""

POLLING = 1000
"""After so many rounds with nothing else going on, async tasks must be polling for a timer."""

_BRINK = 1e-6  # How far short of a deadline the clock may stop.
_FAR = 1e18
_STOPS_SHORT = "but it stops just short of that"


class Clock:
    """Keeps the delays that are under way. Only the stage sets the time."""

    def __init__(
        self, stage: Stage, incidents: Incidents, awaits_peers: Callable[[], bool], max_steps: int
    ) -> None:
        self.delays: dict[Delay, DelayStep] = {}
        self.busy_since: float | None = None  # Since when devices or threads have had work to do.
        self.met_bounds = False  # Whether anything has had a bound on how long it may take.
        self._stage = stage
        self._loop = stage.loop
        self._incidents = incidents
        self._awaits_peers = awaits_peers
        self._most_polls = max_steps // 8
        self._waits = 0  # How many of the delays keep nothing busy.
        self._limits: dict[Delay, float] = {}  # When those with a bound must have ended.
        self._step: TimerStep | None = None
        self._stopped_short = False
        self._reach = 2 * _BRINK  # How far the clock may move between two rounds.
        self._slow: bool | None = None  # Whether pauses that have a bound last as long as they may.

    def add(self, delay: Delay) -> DelayStep:
        step = self.delays[delay] = DelayStep(delay, self._stage.seconds)
        self._waits += delay.kind != "thread"
        if delay.at_most < math.inf:
            self._limits[delay], self.met_bounds = step.began + delay.at_most, True
        return step

    def remove(self, delay: Delay) -> DelayStep:
        self._waits -= delay.kind != "thread"
        self._limits.pop(delay, None)
        return self.delays.pop(delay)

    def notice(self, others: int) -> None:
        """There are so many steps on offer, besides the loop's turns."""
        if others == self._waits:
            self.busy_since = None
        elif self.busy_since is None:
            self.busy_since, self.met_bounds = self._stage.seconds, True

    # The timer that may go off.

    def while_waiting(self) -> TimerStep | None:
        """One that may overtake the steps on offer, none of which is the loop's."""
        stopped_short, self._stopped_short = self._stopped_short, False
        return None if stopped_short else self._timer(self._latest())

    def between_rounds(self) -> TimerStep | None:
        """One that the schedule has go off before the loop's next round."""
        stage, deadline = self._stage, self._loop.next_deadline()
        if not 0 < deadline - stage.seconds <= STALL:
            return None
        if deadline - stage.seconds <= self._reach:
            goes_off = stage.choose(2, lambda _: _describe(deadline), rare=True)
        elif goes_off := (
            not stage.seconds
            and deadline == self._loop.next_timeout()
            and self._incidents.happens("stall", lambda: _describe(deadline))
        ):
            self._reach = STALL
        return self._timer(deadline) if goes_off else None

    def for_pollers(self, rounds: int, turns: int) -> TimerStep | None:
        """One for tasks that have long had only each other for company."""
        seconds, loop = self._stage.seconds, self._loop
        # They may only have much to do, which must not trip a generous timeout.
        if (
            self._stage.version >= 4
            and turns < self._most_polls
            and loop.next_deadline() - seconds > LAG * rounds / POLLING
            and loop.next_timeout() < math.inf
        ):
            return None
        return self._timer(self._bound())

    def _timer(self, latest: float) -> TimerStep | None:
        deadline = self._loop.next_deadline()
        if deadline > latest:
            return None
        if self._step is None or self._step.subject != deadline:
            self._step = TimerStep(deadline)
        return self._step

    def _bound(self) -> float:
        return min(self._limits.values(), default=_FAR)

    def _latest(self) -> float:
        """How far the clock may go while the steps on offer wait."""
        latest = min(self._bound(), _FAR if self.busy_since is None else self.busy_since + LAG)
        if self._waits and self._loop.next_deadline() <= latest:
            # A test that sleeps in place of I/O must not trip over a generous timeout, nor any
            # program over the one that collectives have.
            is_timed = self._stage.jitter and self._loop.next_timeout() < math.inf
            kinds = {"sleep", "pause"} if self._awaits_peers() else {"sleep"} if is_timed else ()
            for delay, step in self.delays.items():
                if delay.kind in kinds:
                    return min(latest, step.began + LAG)
        return latest

    # What the clock shows after a step that the loop has waited for.

    def short_of(self, deadline: float) -> float | None:
        """Where the clock stops, if the schedule has something else end just before a deadline."""
        stage = self._stage
        if stage.version < 4 or deadline - stage.seconds <= self._reach:
            return None
        is_sleep = deadline != self._loop.next_timeout()
        if is_sleep and stage.jitter:  # It can end before any round as it is.
            return None
        # A task gets far ahead only if many of its sleeps in a row end first.
        self._stopped_short = bool(stage.choose(2, lambda _: _STOPS_SHORT, rare=is_sleep))
        return deadline - _BRINK if self._stopped_short else None

    def end_of(self, delay: Delay) -> float | None:
        """When a pause ends, if it takes its time. Several together may then outlast a timeout."""
        if delay.kind != "pause" or not 0 < delay.at_most < math.inf:
            return None
        if self._slow is None:
            self._slow = bool(self._stage.choose(2, lambda _: "pauses last as long as they may"))
        return min(self._latest(), self._loop.next_deadline()) - _BRINK if self._slow else None


def _describe(deadline: float) -> str:
    return f"the clock reaches {deadline:g} s while the loop is busy"
