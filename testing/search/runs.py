"""Which runs to make: the policy and the incidents of each."""

import collections
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from millstream.testing.loops.protocol import Fault
from millstream.testing.search.exhaustive import Exhaustive
from millstream.testing.search.incidents import Incident, IncidentKind
from millstream.testing.search.policies import Lags, Policy, Priorities, Sampler, Uniform
from millstream.testing.search.schedules import Seeded
from millstream.testing.search.trial import Trial

STRATEGIES = ("mixed", "random", "pct", "exhaustive")

# Most runs treat a "cpu" device as a GPU, which can take more orders.
_CPU_EVERY = 3


class Attempt(NamedTuple):
    policy: Policy  # Ready for the run.
    incidents: frozenset[Incident]
    seeded: Seeded | None = None
    like_cpu: bool = False
    lead: int = 0


class Search:
    """Yields attempts until none is left. Have it `learn` from each before taking the next."""

    def __init__(
        self,
        strategy: str | Policy,
        seed: int,
        faults: Sequence[Fault],
        isolated_ranks: bool,
    ) -> None:
        self.chances = collections.Counter[IncidentKind]()  # The most that any run has had.
        self.met_delays = False
        self._takes_time = False  # Whether the program has waits whose lengths a timeout relies on.
        self._leads: set[int] = set()
        self._strategy = strategy
        self._random = random.Random(f"{seed}").random
        self.faults = faults
        self.isolated_ranks = isolated_ranks

    def learn(self, trial: Trial) -> None:
        self.chances |= trial.incidents.chances
        self.met_delays = trial.met_delays
        taken = trial.taken
        if not taken.lead and isinstance(self._strategy, str):
            self._leads |= trial.clock.leads
        if not any(kind == "stall" for kind, _ in taken.incidents):
            self._takes_time |= trial.seconds > 0 or trial.clock.met_bounds

    def _kinds(self) -> list[IncidentKind]:
        """Those of the incidents to try, besides collections."""
        kinds: list[IncidentKind] = list(self.faults)
        if isinstance(self._strategy, str) and not self._takes_time:
            kinds.append("stall")
        return [kind for kind in kinds if self.chances[kind]]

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
            if self._strategy == "mixed" and isinstance(policy, Lags) and not self.met_delays:
                continue
            seed = self._below(2**32)
            if not policy.begin(seed):
                return
            seeded = None
            if isinstance(policy, Sampler):
                horizon = policy.horizon if isinstance(policy, Priorities) else None
                seeded = Seeded(seed, horizon, isinstance(policy, Lags), policy.span)
            like_cpu = seeded is not None and seed % _CPU_EVERY == 0
            lead = self._lead()
            yield Attempt(policy, frozenset(self._incidents()), seeded, like_cpu, lead)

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
        yield from _orders(frozenset())
        for lead in sorted(self._leads):
            yield from _orders(frozenset(), lead)
        for kind, chances in [(kind, self.chances[kind]) for kind in self._kinds()]:
            for ordinal in range(chances):
                yield from _orders(frozenset([Incident(kind, ordinal)]))


def _orders(incidents: frozenset[Incident], lead: int = 0) -> Iterator[Attempt]:
    # Which task an incident strikes depends on the order, so with one no two steps commute.
    policy = Exhaustive(reduce=not incidents)
    while policy.begin(0):
        yield Attempt(policy, incidents, lead=lead)
