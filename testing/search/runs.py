"""Which runs to make: the policy and the incidents of each."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from millstream.scheduler.backends.simulator.world import Fault
from millstream.testing.search.exhaustive import Exhaustive
from millstream.testing.search.incidents import KINDS, Incident
from millstream.testing.search.policies import Lags, Policy, Priorities, Sampler, Uniform
from millstream.testing.search.schedules import Schedule, Seeded
from millstream.testing.search.trial import Trial
from millstream.testing.steps import Place

STRATEGIES = ("mixed", "random", "pct", "exhaustive")

# Most runs treat a "cpu" device as a GPU, which can take more orders.
_CPU_EVERY = 3


class Attempt(NamedTuple):
    policy: Policy  # Ready for the run.
    schedule: Schedule  # Its choices are `Seeded` if the policy's can be told so.


class Search:
    """Yields attempts until none is left. Have it `learn` from each before taking the next."""

    def __init__(
        self,
        base: Schedule,
        strategy: str | Policy,
        seed: int,
        faults: Sequence[Fault],
        isolated_ranks: bool,
    ) -> None:
        self.chances = dict.fromkeys(KINDS, 0)  # The most that any run has had.
        self._base = base
        self._leads: set[int] = set()
        self._sequels: list[Mapping[Place, int]] = []  # Those of the latest run.
        self._strategy = strategy
        self._random = random.Random(f"{seed}").random
        self.faults = faults
        self.isolated_ranks = isolated_ranks

    def learn(self, trial: Trial) -> None:
        for kind, count in trial.incidents.chances.items():
            if count > self.chances[kind]:
                self.chances[kind] = count
        if trial.met_delays and not self._base.delays:
            self._base = attrs.evolve(self._base, delays=True)
        if not trial.clock.lead and isinstance(self._strategy, str):
            self._leads |= trial.clock.leads
        self._sequels = trial.choices.sequels()

    def _kinds(self) -> list[Fault]:
        """Those of the faults that have found something to strike."""
        return [kind for kind in self.faults if self.chances[kind]]

    def __iter__(self) -> Iterator[Attempt]:
        if self._strategy == "exhaustive":
            return self._every_order()
        if not isinstance(self._strategy, str):
            return self._samples([self._strategy])
        policies: dict[str, list[Policy]] = {"random": [Uniform()], "pct": [Priorities()]}
        return self._samples(
            policies.get(self._strategy) or [Uniform(), Priorities(), Lags(), Lags()]
        )

    def _samples(self, policies: Sequence[Policy]) -> Iterator[Attempt]:
        for policy in itertools.cycle(policies):
            if self._strategy == "mixed" and isinstance(policy, Lags) and not self._base.delays:
                continue
            seed = self._below(2**32)
            if not policy.begin(seed):
                return
            lead, incidents = self._lead(), frozenset(self._incidents())
            if not isinstance(policy, Sampler):
                yield Attempt(policy, attrs.evolve(self._base, incidents=incidents))
                continue
            horizon = policy.horizon if isinstance(policy, Priorities) else None
            schedule = attrs.evolve(
                self._base,
                lead=lead,
                incidents=incidents,
                like_cpu=seed % _CPU_EVERY == 0,
                choices=Seeded(seed, horizon, isinstance(policy, Lags), policy.span),
            )
            yield Attempt(policy, schedule)
            while self._sequels and self._below(2):
                answers = self._sequels[self._below(len(self._sequels))]
                schedule = attrs.evolve(schedule, answers=answers)
                yield Attempt(schedule.policy(), schedule)

    def _incidents(self) -> Iterator[Incident]:
        for _ in range(self._below(3)):
            yield Incident("collect", self._below(self.chances["collect"]))
        # One fault at most, so that its effects aren't hidden by another's. Some runs have none.
        if (kinds := self._kinds()) and self._below(8):
            kind = kinds[self._below(len(kinds))]
            yield Incident(kind, self._below(self.chances[kind]))

    def _lead(self) -> int:
        leads = self._leads
        return sorted(leads)[self._below(len(leads))] if leads and self._below(2) else 0

    def _below(self, limit: int) -> int:
        return int(self._random() * limit)

    def _every_order(self) -> Iterator[Attempt]:
        yield from self._orders(frozenset())
        for lead in sorted(self._leads):
            yield from self._orders(frozenset(), lead)
        for kind, chances in [(kind, self.chances[kind]) for kind in self._kinds()]:
            for ordinal in range(chances):
                yield from self._orders(frozenset([Incident(kind, ordinal)]))

    def _orders(self, incidents: frozenset[Incident], lead: int = 0) -> Iterator[Attempt]:
        # Which task an incident strikes depends on the order, so with one no two steps commute.
        policy = Exhaustive(reduce=not incidents)
        while policy.begin(0):
            yield Attempt(policy, attrs.evolve(self._base, incidents=incidents, lead=lead))
