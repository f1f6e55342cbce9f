"""The things that can happen next in a run, and the order in which they are offered."""

import bisect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from millstream.scheduler.backends.simulator.world import Move
from millstream.streams.checks import deadlock
from millstream.testing.causality import Footprint
from millstream.testing.loops.protocol import Chance, Delay, Loop, Turn
from millstream.testing.places import cite, whereabouts

LOOP, CLOCK = 0, 1
"""As actors. Streams have the numbers above, and tasks, threads and connections those below."""

_VERBS = {
    "issue": "the issue",
    "complete": "the completion",
    "start": "the start",
    "run": "the body",
    "end": "the end",
}


class Step:
    """Something that can happen next. `str` of it says what."""

    __slots__ = ("_order", "_since", "actor", "footprint", "subject")

    _since: int  # The number of the step at which it joined the lineup.

    def __init__(self, actor: int, order: tuple[int, int], subject: Any = None) -> None:
        self.actor = actor
        """The same for all steps of one stream, async task or thread."""
        self._order = order
        self.subject = subject
        self.footprint: Footprint | None = None  # Once it is taken, if anyone wants to know.

    def reluctance(self) -> int:
        """A search that is free to choose takes the lowest: the loop's steps, and a body last."""
        return 0


class DeviceStep(Step):
    __slots__ = ()
    subject: Move

    def __str__(self) -> str:
        return f"{_VERBS[self.subject.phase]} of {deadlock.name(self.subject.node)}"

    def reluctance(self) -> int:
        return 2 if self.subject.phase == "run" else 1


class CallbackStep(Step):
    __slots__ = ()

    def __str__(self) -> str:
        return "the loop's callbacks and wake-ups"


class TaskStep(Step):
    __slots__ = ("_loop", "opens_round")
    subject: Turn

    def __init__(self, loop: Loop, turn: Turn) -> None:
        number = loop.number(turn)
        self.actor, self._order, self.subject, self.footprint = -number, (2, number), turn, None
        self._loop = loop
        self.opens_round = loop.opens_round

    def __str__(self) -> str:
        if not self.actor:
            return "a callback of the loop's"
        place = whereabouts(self._loop.coroutine(self.subject))
        if place is None:
            return f"a turn of async task {self._order[1]}"
        return f"a turn of {place.name}(), async task {self._order[1]}, from {place}"


class DelayStep(Step):
    __slots__ = ("began",)
    subject: Delay

    def __init__(self, delay: Delay, seconds: float) -> None:
        super().__init__(-delay.number, (1, delay.order or delay.number), delay)
        self.began = seconds

    def __str__(self) -> str:
        delay = self.subject
        who = f" of async task {delay.number}" if delay.kind in ("pause", "sleep") else ""
        return f"{delay.what}{who}{f'  {cite(delay.site)}' if delay.site else ''}"

    def reluctance(self) -> int:
        return 1


class TimerStep(Step):
    __slots__ = ()
    subject: float

    def __init__(self, deadline: float) -> None:
        super().__init__(CLOCK, (3, 0), deadline)

    def __str__(self) -> str:
        return f"the clock reaching {self.subject:g} s"

    def reluctance(self) -> int:
        return 3


Place: TypeAlias = tuple[int, int]
"""An actor, and how many questions it has had. Other actors' steps seldom change that."""


class Question(NamedTuple):
    """A call of `Director.choose`."""

    place: Place
    describe: Callable[[int], str]
    rare: bool
    chance: Chance | None


class Option(Step):
    """One way for the step that is being taken to go on. The first is the plainest."""

    __slots__ = ()
    subject: Question

    def __init__(self, question: Question, number: int) -> None:
        super().__init__(question.place[0], (4, number), question)

    def __str__(self) -> str:
        number = self._order[1]
        return self.subject.describe(number) if number else "nothing out of the ordinary"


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
        bisect.insort(self.steps, step, 0, self._prompt, key=_order)
        self._prompt += 1

    def take(self, position: int) -> Step:
        steps = self.steps
        if position:
            steps += steps[:position]
            del steps[:position]
        self._prompt = self._prompt - position - 1 if self._prompt > position else 0
        return steps.pop(0)

    def remove(self, step: Step) -> Step:
        position = self.steps.index(step)
        self._prompt -= position < self._prompt
        return self.steps.pop(position)
