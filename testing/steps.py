"""The things that can happen next in a run, and the order in which they are offered."""

import bisect
import operator
from typing import Any

from trio.lowlevel import Task

from millstream.base.sites import quote
from millstream.scheduler.simulator.world import Move
from millstream.streams.checks import deadlock
from millstream.streams.functions import FunctionWork
from millstream.testing.reports import whereabouts

_VERBS = {
    "issue": "the issue",
    "complete": "the completion",
    "start": "the start",
    "run": "the body",
    "end": "the end",
}


class Step:
    """Something that can happen next. `str` of it says what."""

    __slots__ = ("_order", "_since", "_subject", "actor")

    _since: int  # The number of the step at which it joined the lineup.

    def __init__(self, actor: int, order: tuple[int, int], subject: Any = None) -> None:
        self.actor = actor
        """The same for all steps of one stream or async task."""
        self._order = order
        self._subject = subject

    def _commutes_with(self, other: "Step") -> bool:
        """Whether no program can tell which of the two came first."""
        return False


class DeviceStep(Step):
    __slots__ = ()
    _subject: Move

    def __str__(self) -> str:
        return f"{_VERBS[self._subject.phase]} of {deadlock.name(self._subject.node)}"

    def _commutes_with(self, other: Step) -> bool:
        if not isinstance(other, DeviceStep):
            return False
        phases = {self._phase(), other._phase()}
        # Only code on the loop can tell that a function has started, by failing to cancel it.
        return None not in phases and "start" in phases

    def _phase(self) -> str | None:
        """Its phase, or None if it may have effects beyond those of its phase."""
        phase, node = self._subject.phase, self._subject.node
        work = node.work
        if work is None or node.gates or node.dropped:
            return None
        if node.lane.engine.inherited(node) is not None:
            return None
        return None if phase == "start" and type(work) is not FunctionWork else phase


class CallbackStep(Step):
    __slots__ = ()

    def __str__(self) -> str:
        return "the loop's callbacks and wake-ups"


class TaskStep(Step):
    __slots__ = ()
    _subject: Task

    def __str__(self) -> str:
        place = whereabouts(self._subject)
        if place is None:
            return f"a turn of async task {self._order[1]}"
        return f"a turn of {place[0]}(), async task {self._order[1]}, from {quote(place[1])}"


class TimerStep(Step):
    __slots__ = ()
    _subject: float

    def __str__(self) -> str:
        return f"the clock reaching {self._subject:g} s"


_order = operator.attrgetter("_order")


class Lineup:
    """The steps on offer, plainest first.

    Taking any but the first holds back all before it, until nothing else is left. So one choice can
    make a stream slow for long, and most bugs need only one or two that aren't the first.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._prompt = 0  # How many at the front have not been held back.

    def add(self, step: Step, now: int) -> None:
        step._since = now
        bisect.insort(self.steps, step, hi=self._prompt, key=_order)
        self._prompt += 1

    def take(self, position: int) -> Step:
        steps = self.steps
        if position:
            steps += steps[:position]
            del steps[:position]
        self._prompt = self._prompt - position - 1 if self._prompt > position else 0
        return steps.pop(0)

    def remove(self, step: Step) -> None:
        position = self.steps.index(step)
        del self.steps[position]
        self._prompt -= position < self._prompt
