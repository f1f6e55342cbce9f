"""Putting a run's choices to its policy, and keeping what it takes to repeat them."""

from collections.abc import Callable, Mapping, Sequence

from millstream.base.errors import UsageError
from millstream.testing.loops.protocol import Chance
from millstream.testing.report.story import Story
from millstream.testing.search.exhaustive import Exhaustive
from millstream.testing.search.policies import Policy, Priorities, Sampler, Script, Uniform
from millstream.testing.steps import Option, Place, Question, Step

_HEED_ONLY_FORKS = Uniform, Priorities, Script


class Choices:
    """Of the chances, a run takes those that are `given`, unless its policy is exhaustive."""

    def __init__(self, policy: Policy, given: Mapping[Place, int], story: Story | None) -> None:
        self.forks = 0  # The steps at which there was a choice.
        self.positions: dict[int, int] = {}  # By fork, where it was not the first step.
        self.answers: dict[Place, int] = {}  # Where it was not the first option.
        # Those passed by, each with its count of options and the chances taken before it.
        self._chances: list[tuple[Chance, Place, int, Mapping[Place, int]]] = []
        self._taken: Mapping[Place, int] = {}
        # Whether the policy or the story is to be told even of a step that is the only one.
        self.hears_every_step = story is not None or type(policy) not in _HEED_ONLY_FORKS
        self._choose_step = policy.choose_step if isinstance(policy, Sampler) else policy.choose
        self._policy = policy
        self._given = given
        self._story = story
        self._asked: dict[int, int] = {}  # How many questions each actor has had.

    def of_step(self, number: int, steps: Sequence[Step]) -> int:
        """The position of the step that is to have this number."""
        position = self._choose_step(steps)
        count = len(steps)
        if position != 0 and position not in range(count):
            raise _out_of_range(position, count)
        if count > 1:
            if position:
                self.positions[self.forks] = position
            self.forks += 1
        if self._story is not None:
            self._story.chose(number, steps, position)
        return position

    def of_option(
        self,
        actor: int,
        count: int,
        describe: Callable[[int], str],
        rare: bool,
        chance: Chance | None,
    ) -> int:
        ordinal = self._asked.get(actor, 0)
        self._asked[actor] = ordinal + 1
        place = actor, ordinal
        if chance is None or type(self._policy) is Exhaustive:
            question = Question(place, describe, rare, chance)
            answer = self._policy.choose([Option(question, each) for each in range(count)])
        elif answer := min(self._given.get(place, 0), count - 1):
            self._taken = {**self._taken, place: answer}
            # An earlier run has offered those that are open, but this one may open more.
            self._chances = [each for each in self._chances if not each[0].is_open]
        else:
            self._chances.append((chance, place, count, self._taken))
        if answer not in range(count):
            raise _out_of_range(answer, count)
        if answer:
            self.answers[place] = answer
        return answer

    def sequels(self) -> list[Mapping[Place, int]]:
        """What to give each run that is like this one up to an open chance, and takes that."""
        return [
            {**taken, place: answer}
            for chance, place, count, taken in self._chances
            if chance.is_open
            for answer in range(1, count)
        ]


def _out_of_range(position: object, count: int) -> UsageError:
    return UsageError(f"choose() must return a position among {count} steps: {position!r}.")
