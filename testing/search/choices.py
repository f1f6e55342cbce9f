"""Putting a run's choices to its policy, and keeping what it takes to repeat them."""

from collections.abc import Callable, Mapping, Sequence

from millstream.base.errors import UsageError
from millstream.testing.report.story import Story
from millstream.testing.search.exhaustive import Exhaustive
from millstream.testing.search.policies import Policy, Priorities, Sampler, Script, Uniform
from millstream.testing.steps import Chance, Option, Place, Question, Step

_HEED_ONLY_FORKS = Uniform, Priorities, Script


class Choices:
    """Of the chances, a run takes those that are `given`, unless its policy is exhaustive."""

    def __init__(self, policy: Policy, given: Mapping[Place, int], story: Story | None) -> None:
        self.forks = 0  # The steps at which there was a choice.
        self.positions: dict[int, int] = {}  # By fork, where it was not the first step.
        self.answers: dict[Place, int] = {}  # Where it was not the first option.
        # Those passed by since the last that was taken, with each answer that would take them.
        self.chances: list[tuple[Chance, Place, int]] = []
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
        question = Question((actor, ordinal), describe, rare, chance)
        if chance is None or isinstance(self._policy, Exhaustive):
            answer = self._policy.choose([Option(question, each) for each in range(count)])
        elif answer := min(self._given.get(question.place, 0), count - 1):
            self.chances.clear()
        else:
            self.chances += ((chance, question.place, each) for each in range(1, count))
        if answer not in range(count):
            raise _out_of_range(answer, count)
        if answer:
            self.answers[question.place] = answer
        return answer


def _out_of_range(position: object, count: int) -> UsageError:
    return UsageError(f"choose() must return a position among {count} steps: {position!r}.")
