"""Plans, and the cache that keeps them."""

import functools
import heapq
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs

from millstream.base.log import logger
from millstream.base.native import Lock, later
from millstream.base.options import at_least
from millstream.kernels.launch.core import Binding, PlanIndex
from millstream.kernels.plans.statistics import PlanStatistics
from millstream.kernels.plans.ties import Tie
from millstream.memory.spec import Spec


@attrs.frozen
class Plan:
    """What a kernel's plan step returns.

    `run(*operands, out=...)` does a launch. If `workspace` is a number of bytes or a `Spec`, each
    launch also gets its own `workspace=` array, zeroed first if `clean_workspace`. `release()` is
    called once, when the plan has left the cache and its last launch has ended. `check(*operands)`
    is called at each submit that has scalar operands, to refuse values that the plan can't take.
    An elementwise plan is `divisible` if `run` takes any matching pieces of the operands and the
    output, with no workspace, on several threads at once. It is then fused, and shared when large.
    """

    run: Callable[..., Any]
    workspace: int | Spec | None = attrs.field(default=None, kw_only=True)
    clean_workspace: bool = attrs.field(default=False, kw_only=True)
    release: Callable[[], object] | None = attrs.field(default=None, kw_only=True)
    check: Callable[..., object] | None = attrs.field(default=None, kw_only=True)
    divisible: bool = attrs.field(default=False, kw_only=True)


class PlanCache(PlanIndex):
    """A device's plans, as `device.plans`. The least recently used goes first."""

    def __init__(self, capacity: int = 1024, most_bytes: float = 32 << 20) -> None:
        self._capacity = at_least(0, "The plan cache's size", capacity)
        self._most_bytes = most_bytes  # Of the arrays and strings among the plans' attributes.
        self._lock = Lock()  # A hit needs none. Launches of dynamic shape are planned on workers.
        self._misses = self._nbytes = 0
        self._by_age: list[tuple[int, Binding]] = []  # A heap, by stamps that may be out of date.
        self._releases: set[Callable[[], object]] = set()

    def resize(self, capacity: int) -> None:
        """Keep at most this many plans from now on."""
        self._lock.call(self._resize, at_least(0, "The plan cache's size", capacity))

    def clear(self) -> None:
        self._lock.call(self._evict, 0)

    def statistics(self) -> PlanStatistics:
        return self._lock.call(self._statistics)

    def find(self, key: Hashable) -> Binding | None:
        binding = self.by_key.get(key) or self.fit(key)
        if binding is None:
            self._lock.call(self._count_miss)
        else:
            self.stamp(binding, True)
        return binding

    def keep(self, key: Hashable, binding: Binding, objects: Sequence[object], nbytes: int) -> None:
        """Cache it while the objects live, unless `key` is None. Its attributes take `nbytes`."""
        if objects:
            drop = functools.partial(_drop, weakref.ref(self), weakref.ref(binding))
            binding.tie = Tie(objects, drop)
            binding.needs = binding.tie.references
        if key is not None and nbytes <= self._most_bytes:
            binding.key, binding.kept_bytes = key, nbytes
            self._lock.call(self._add, binding)

    def forget(self, binding: Binding) -> None:
        """From a finalizer, maybe. The key goes at once, before its ids can be used again."""
        if self.by_key.get(binding.key) is binding:
            self.discard(binding)
            later(self._lock.call, self._remove, binding)

    def _statistics(self) -> PlanStatistics:
        return PlanStatistics(self.hits, self._misses, len(self.by_key), self._capacity)

    def _resize(self, capacity: int) -> list[Binding]:
        self._capacity = capacity
        return self._evict(capacity)

    def _count_miss(self) -> None:
        self._misses += 1

    def _add(self, binding: Binding) -> list[Binding]:
        if binding.key not in self.by_key:
            self.stamp(binding, False)
            heapq.heappush(self._by_age, (binding.last_use, binding))
            self.by_key[binding.key] = binding
            self._nbytes += binding.kept_bytes
        return self._evict(self._capacity)

    def _remove(self, binding: Binding) -> None:
        by_age = [each for each in self._by_age if each[1] is not binding]
        self._nbytes -= binding.kept_bytes * (len(self._by_age) - len(by_age))
        heapq.heapify(by_age)
        self._by_age = by_age

    def _evict(self, down_to: int) -> list[Binding]:
        """Returns them, so that their release hooks run outside the lock."""
        evicted = []
        if not down_to or self.families > 2 * down_to:
            self.forget_families()
        while self._by_age and (len(self._by_age) > down_to or self._nbytes > self._most_bytes):
            stamp, binding = self._by_age[0]
            if stamp == binding.last_use or not down_to:
                self.discard(binding)
                self._nbytes -= binding.kept_bytes
                evicted.append(heapq.heappop(self._by_age)[1])
            else:
                heapq.heapreplace(self._by_age, (binding.last_use, binding))
        return evicted

    def release_with(self, binding: Binding, hook: Callable[[], object]) -> None:
        def release() -> None:
            self._releases.discard(finalizer)
            release_plan(hook)

        finalizer = weakref.finalize(binding, release)
        self._releases.add(finalizer)

    def close(self) -> None:
        """Release every plan, those that prepared launches hold too."""
        self.clear()
        for finalizer in list(self._releases):
            finalizer()


def _drop(cache: "weakref.ref[PlanCache]", entry: "weakref.ref[Binding]") -> None:
    plans, binding = cache(), entry()
    if plans is not None and binding is not None:
        plans.forget(binding)


def release_plan(hook: Callable[[], object]) -> None:
    try:
        hook()
    except Exception:
        logger.exception("A plan's release hook failed.")
