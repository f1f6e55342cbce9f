"""Making a failing schedule as plain as it can be while it fails in the same way."""

import itertools
import traceback
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import attrs

from millstream.testing.run.stage import Program, leaves
from millstream.testing.search.schedules import Schedule
from millstream.testing.search.trial import Trial

# Counted, not timed, so that one seed always gives one schedule.
_MOST_RUNS = 600
_MOST_STEPS = 400_000


def symptom(trial: Trial) -> Hashable:
    """What two failures share if they are the same bug: the errors' types and where they arose."""
    found = set()
    for error in leaves(trial.error) if trial.failed else ():
        frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        found.add((type(error).__qualname__, *frames[-1:]))
    return frozenset(found)


class Shrinker:
    def __init__(self, program: Program, trial: Trial) -> None:
        self.best = trial.taken
        self._program = program
        self._symptom = symptom(trial)
        self._forks = trial.choices.forks
        self._tried: set[Hashable] = set()
        self._runs = min(_MOST_RUNS, _MOST_STEPS // max(1, trial.steps))
        self._steps = 0

    def shrink(self) -> Schedule:
        self._drop_incidents()
        self._attempt({})
        self._drop_answers()
        # Most bugs need one step held back. Looking for it is far quicker than paring down a
        # random walk, in which each choice depends on all those before it.
        if not (self._attempt({}) or any(map(self._attempt, self._single_holds()))):
            self._drop_choices()
            self._lower_choices()
            self._drop_choices()
        self._drop_answers()
        self._drop_incidents()
        return self.best

    def _drop_incidents(self) -> None:
        for incident in sorted(self.best.incidents):
            self._attempt(self._choices(), incidents=self.best.incidents - {incident})

    def _drop_answers(self) -> None:
        """Take them all out, then halves and so on, for a third of the runs at most."""
        size, last = 2 * len(self.best.answers), len(self._tried) + self._runs // 3
        while size := size // 2:
            places = sorted(self.best.answers)
            for start in range(0, len(places), size):
                if len(self._tried) > last:
                    return
                gone = places[start : start + size]
                kept = {at: each for at, each in self.best.answers.items() if at not in gone}
                # An answer changes what follows, so choices that were made after it may be wrong.
                self._attempt({}, answers=kept) or self._attempt(self._choices(), answers=kept)

    def _choices(self) -> Mapping[int, int]:
        assert isinstance(self.best.choices, Mapping)
        return self.best.choices

    def _drop_choices(self) -> None:
        """Take runs of choices out, long ones first, with and without closing the gap."""
        size = len(self._choices())
        while size := size // 2 or (size > 1):
            end = len(self._choices())
            while end > 0:
                self._drop_run(max(0, end - size), end)
                end = min(end - size, len(self._choices()))

    def _drop_run(self, start: int, end: int) -> None:
        items = sorted(self._choices().items())
        before, after = items[:start], items[end:]
        span = items[end - 1][0] - items[start][0] + 1
        for shift in (0, span, -1) if after else (0,):
            if self._attempt(dict([*before, *((at - shift, value) for at, value in after)])):
                return

    def _lower_choices(self) -> None:
        for number in sorted(self._choices()):
            if self._choices().get(number, 0) > 1:
                self._attempt({**self._choices(), number: 1})

    def _single_holds(self) -> Iterator[Mapping[int, int]]:
        """As many as half of the runs allow, spread over the whole schedule."""
        if _weight(self._choices()) > 1:
            forks, count = self._forks, min(self._forks, self._runs // 2)
            numbers = [index * forks // count for index in range(count)]
            holds = ({number: position} for position in (1, 2) for number in numbers)
            yield from itertools.islice(holds, self._runs // 2)

    def _attempt(self, choices: Mapping[int, int], **changes: Any) -> bool:
        """Adopt the schedule if it fails in the same way, and is plainer."""
        schedule = attrs.evolve(self.best, choices=choices, **changes)
        key = frozenset(choices.items()), frozenset(schedule.answers.items()), schedule.incidents
        if key in self._tried or len(self._tried) >= self._runs or self._steps > _MOST_STEPS:
            return False
        self._tried.add(key)
        trial = Trial(schedule, schedule.policy()).run(self._program)
        self._steps += trial.steps
        if symptom(trial) != self._symptom or _rank(trial.taken) >= _rank(self.best):
            return False
        self.best, self._forks = trial.taken, trial.choices.forks
        return True


def _weight(choices: Mapping[int, int]) -> int:
    return sum(choices.values())


def _rank(schedule: Schedule) -> tuple[int, int, int]:
    assert isinstance(schedule.choices, Mapping)
    departures = len(schedule.choices) + len(schedule.answers)
    return len(schedule.incidents), departures, _weight(schedule.choices)
