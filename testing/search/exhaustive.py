"""Trying one order out of each set of those that can't differ.

This is dynamic partial-order reduction, with source sets and sleep sets. The search is depth first,
and starts with one order. Wherever two steps of a run race, it notes a step to try in place of the
earlier one, which leads to the other order. A step that has been tried at a fork then sleeps in
that fork's later branches, until one that doesn't commute with it is taken.
"""

from collections.abc import Sequence

import attrs

from millstream.testing.causality import Footprint
from millstream.testing.errors import ReplayDiverged
from millstream.testing.loops.protocol import Chance
from millstream.testing.steps import Option, Step, TimerStep


@attrs.define
class _Answer:
    """Which is taken of a set of options within a step."""

    count: int
    allowed: bool  # Whether any but the first may be. For a `Chance`, once a run has left it open.
    taken: int = 0


@attrs.define
class _Fork:
    """A point in the search. The numbers are positions among its steps."""

    actors: list[int]
    chosen: int
    asleep: set[int]
    wanted: set[int] = attrs.field(factory=set)
    tried: dict[int, Footprint | None] = attrs.field(factory=dict)
    steps: Sequence[Step] = ()  # In the latest run.
    answers: list[_Answer] = attrs.field(factory=list)  # Within the chosen step.

    @property
    def step(self) -> Step:
        return self.steps[self.chosen]

    def untried(self) -> set[int]:
        return self.wanted - self.asleep - self.tried.keys() - {self.chosen}

    def advance(self) -> bool:
        """Turn to the next branch, if one is left: other options first, and then another step."""
        while self.answers:
            answer = self.answers[-1]
            if answer.allowed and answer.taken + 1 < answer.count:
                answer.taken += 1
                return True
            self.answers.pop()
        if untried := self.untried():
            self.tried[self.chosen] = self.step.footprint
            self.chosen = min(untried)
        return bool(untried)


class Exhaustive:
    """With `reduce`, each step must be given its footprint as it is taken."""

    def __init__(self, *, reduce: bool = True) -> None:
        self.reduce = reduce
        self._forks: list[_Fork] = []
        self._begun = False
        self._runs = 0
        self._known = 0  # How many forks the latest run shared with the one before.
        self._chances: list[tuple[Chance, _Answer]] = []  # Those of the latest run.

    def begin(self, seed: int) -> bool:
        forks = self._forks
        if self.reduce:
            self._study()
        while self._chances:
            chance, answer = self._chances.pop()
            answer.allowed |= chance.is_open
        while forks and not forks[-1].advance():
            forks.pop()
        if self._begun and not forks:
            return False
        self._begun = True
        self._runs += 1
        self._known = max(0, len(forks) - 1)
        self._depth = 0
        self._asleep: dict[Step, Footprint] = {}
        self._covered = False  # Whether all that can follow has been tried in another order.
        return True

    def choose(self, steps: Sequence[Step]) -> int:
        if self._covered:
            return 0
        if type(steps[0]) is Option:
            return self._answer(len(steps), steps[0].subject.chance)
        if self._depth and self.reduce:
            self._wake(self._forks[self._depth - 1])
        actors = [step.actor for step in steps]
        if self._depth == len(self._forks):
            asleep = {position for position, step in enumerate(steps) if step in self._asleep}
            awake = [position for position in range(len(steps)) if position not in asleep]
            if not awake:
                self._covered = True
                return 0
            # What is taken early has the fewest steps before it that it seems to race with.
            first = min(awake, key=lambda position: steps[position].reluctance())
            fork = _Fork(actors, first, asleep)
            # The clock is on offer only while the loop waits, so no race would lead to it.
            fork.wanted = {at for at in awake if type(steps[at]) is TimerStep or not self.reduce}
            self._forks.append(fork)
        fork = self._forks[self._depth]
        if fork.actors != actors:
            return self._diverged()
        fork.steps = list(steps)
        self._depth += 1
        self._answered = 0
        return fork.chosen

    def _answer(self, count: int, chance: Chance | None) -> int:
        answers = self._forks[self._depth - 1].answers
        if self._answered == len(answers):
            answers.append(_Answer(count, allowed=chance is None))
        answer = answers[self._answered]
        if count != answer.count:
            return self._diverged()
        if chance is not None:
            self._chances.append((chance, answer))
        self._answered += 1
        return answer.taken

    def _diverged(self) -> int:
        """The first run may differ from all others, as by filling a cache. Then start afresh."""
        if self._runs != 2:
            raise ReplayDiverged(
                "The program took different steps under the same choices, so its schedules can't "
                "be listed. Seed its random numbers, and keep no state from an earlier run."
            )
        self._forks.clear()
        self._begun, self._covered = False, True
        return 0

    def _wake(self, fork: _Fork) -> None:
        taken = _footprint(fork)
        tried = {fork.steps[at]: footprint for at, footprint in fork.tried.items() if footprint}
        sleepers = (self._asleep | tried).items()
        self._asleep = {step: each for step, each in sleepers if each.commutes_with(taken)}

    def _study(self) -> None:
        """Note the other orders that the latest run calls for."""
        forks = self._forks
        for later in range(self._known, len(forks)):
            fork, footprint = forks[later], _footprint(forks[later])
            for earlier in footprint.races:
                self._reverse(earlier, later)
            if footprint.preempts:  # Steps that were never taken race with nothing.
                left = forks[later + 1].steps if later + 1 < len(forks) else ()
                fork.wanted.update(at for at, step in enumerate(fork.steps) if step not in left)

    def _reverse(self, earlier: int, later: int) -> None:
        """Have a run in which the later step comes first."""
        fork, goal = self._forks[earlier], _footprint(self._forks[later])
        between, starts = 0, []
        for index in range(earlier + 1, later + 1):
            footprint = _footprint(self._forks[index])
            if index == later or not footprint.follows(earlier):
                if not footprint.past & between:
                    starts.append(index)
                between |= 1 << index
        offered = {step: position for position, step in enumerate(fork.steps)}
        leads = [index for index in starts if index == later or goal.follows(index)]
        positions = [offered.get(self._forks[index].step) for index in (*leads, *starts)]
        if positions[0] is None:  # The loop had other turns to take first.
            fork.wanted.update(offered.values())
        elif (fork.wanted | fork.asleep | fork.tried.keys()).isdisjoint(positions):
            fork.wanted.add(positions[0])


def _footprint(fork: _Fork) -> Footprint:
    footprint = fork.step.footprint
    assert footprint is not None
    return footprint
