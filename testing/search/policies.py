"""Ways to choose the next step."""

import abc
import collections
import itertools
import operator
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

from millstream.testing.steps import CallbackStep, Option, Place, Step, TaskStep

_SCALES = 6
_LEAST_SPAN = 4
_actor = operator.attrgetter("actor")


@runtime_checkable
class Policy(Protocol):
    """Chooses among steps, for `explore(strategy=...)`."""

    def begin(self, seed: int) -> bool:
        """Get ready for a run, or return False if no schedule is left to try."""

    def choose(self, steps: Sequence[Step]) -> int:
        """The position of the step to take. There may be only one."""


# Of a generator's methods only `random` is promised to give the same values in every Python.


class Sampler(abc.ABC):
    """Chooses at random. Subclasses differ in how they order steps."""

    span = 0  # The most questions with rare options that any actor has had in one run.

    def begin(self, seed: int) -> bool:
        self._random = random.Random(seed).random
        self._span = self.span
        self._series: dict[int, Iterator[bool]] = {}
        return True

    def choose(self, steps: Sequence[Step]) -> int:
        first = steps[0]
        if type(first) is not Option:
            return self.choose_step(steps)
        if not first.subject.rare:
            return int(self._random() * len(steps))
        if first.actor not in self._series:
            self._series[first.actor] = self._departures()
        departs = next(self._series[first.actor])
        return 1 + int(self._random() * (len(steps) - 1)) if departs else 0

    def _departures(self) -> Iterator[bool]:
        """Whether one actor takes each rare option that it is offered.

        Half take one, anywhere in the longest series so far. The rest take them at a rate of any
        scale, which suits short series, and bugs that need several.
        """
        draw = self._random
        target = 1 + int(draw() * max(self._span, _LEAST_SPAN)) if draw() < 0.5 else None
        rate = 0.5 ** (1 + int(draw() * _SCALES))
        for count in itertools.count(1):
            self.span = max(self.span, count)
            yield draw() < rate if target is None else count == target

    @abc.abstractmethod
    def choose_step(self, steps: Sequence[Step]) -> int: ...


class Uniform(Sampler):
    """Any step is as likely as any other."""

    def choose_step(self, steps: Sequence[Step]) -> int:
        return int(self._random() * len(steps)) if len(steps) > 1 else 0


class Priorities(Sampler):
    """Probabilistic concurrency testing (PCT).

    Each actor draws a priority and the highest always goes, but at up to three random points the
    leader drops to the bottom. That finds bugs which need one stream to be far behind another.
    """

    def __init__(self, horizon: int = 32) -> None:
        self.horizon = horizon  # How many choices a run is expected to have.
        self._choices = 0

    def begin(self, seed: int) -> bool:
        self.horizon, self._choices = self._choices or self.horizon, 0
        super().begin(seed)
        draw = self._random
        self._drops = {1 + int(draw() * self.horizon) for _ in range(int(draw() * 4))}
        self._priorities: dict[int, float] = collections.defaultdict(draw)
        return True

    def choose_step(self, steps: Sequence[Step]) -> int:
        if len(steps) == 1:
            return 0
        self._choices += 1
        priorities = self._priorities
        if self._choices in self._drops:
            priorities[max(map(_actor, steps), key=priorities.__getitem__)] = -self._choices
        ranks = [*map(priorities.__getitem__, map(_actor, steps))]
        return ranks.index(max(ranks))


class Lags(Sampler):
    """The loop is quick, and each thing that it waits for takes a random time of its own.

    Such a step draws a priority that it keeps, so one in every n + 1 is overtaken by n others.
    """

    def begin(self, seed: int) -> bool:
        self._priorities: dict[Step, float] = {}
        return super().begin(seed)

    def choose_step(self, steps: Sequence[Step]) -> int:
        priorities = self._priorities
        for step in itertools.filterfalse(priorities.__contains__, steps):
            priorities[step] = self._random() + (type(step) in (TaskStep, CallbackStep))
        ranks = [*map(priorities.__getitem__, steps)]
        position = ranks.index(max(ranks))
        del priorities[steps[position]]
        return position


class Script:
    """Takes the first step, but at the choices listed, which are numbered from 0.

    Likewise it takes the first option, but for the answers listed.
    """

    def __init__(self, choices: Mapping[int, int], answers: Mapping[Place, int]) -> None:
        self._choices = choices
        self._answers = answers

    def begin(self, seed: int) -> bool:
        self._number = -1
        return True

    def choose(self, steps: Sequence[Step]) -> int:
        if len(steps) == 1:
            return 0
        if type(first := steps[0]) is Option:
            return min(self._answers.get(first.subject.place, 0), len(steps) - 1)
        self._number += 1
        return min(self._choices.get(self._number, 0), len(steps) - 1)
