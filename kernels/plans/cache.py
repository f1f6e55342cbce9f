"""Plans, and the cache that keeps them."""

import functools
import heapq
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import numpy as np

from millstream.base.log import logger
from millstream.base.native import Lock, later
from millstream.base.options import at_least
from millstream.kernels.launch.core import BaseBinding, PlanIndex
from millstream.kernels.loops import tiles
from millstream.kernels.loops.machine import Direct
from millstream.kernels.plans.families import family_of
from millstream.kernels.plans.statistics import PlanStatistics
from millstream.kernels.plans.ties import Tie
from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import Spec
from millstream.streams.engine.core import Gate
from millstream.streams.engine.work import Placement
from millstream.tracing.record.records import Label

_BRIEF_BYTES = 1 << 20
"""A built-in op on no more than this takes a GPU about as long as its launch takes the host."""

_KEYWORD_ONLY = (np.maximum, np.minimum)  # They take a third positional argument for a slip.


def placement_of(*, cheap: bool, built_in: bool, native: bool, nbytes: int) -> Placement:
    if cheap:
        return Placement.SPOT
    if not native:
        return Placement.WORKER
    return Placement.BRIEF if built_in and nbytes <= _BRIEF_BYTES else Placement.DEVICE


def takes_out_by_position(function: object) -> bool:
    """A ufunc is a tenth faster when it is given its output so. Another function may ask for it."""
    if type(function) is np.ufunc:
        return function not in _KEYWORD_ONLY
    return getattr(function, "takes_out_by_position", False) is True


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


class Binding(BaseBinding):
    """A plan fitted to one signature: all that a launch needs but its memory.

    The cache and each unfinished launch hold it, and the plan is released when the last lets go.
    """

    def __init__(
        self,
        label: Label,
        call: Callable[..., object],
        outputs: tuple[Layout, ...],
        scratch: tuple[Layout, ...],
        cleans: tuple[int, ...],
        several: bool,
        *,
        placement: Placement,
        built_in: bool,
        on_host: bool,
        as_defined: bool,
        gates: tuple[Gate, ...],
        check: Callable[..., object] | None,
        by_block: Callable[..., object] | None,
        spread: Callable[..., object] | None,
    ) -> None:
        self.label = label
        self.label_bytes = min(label.nbytes, 2**62)
        self.call: Any = call  # As `call(*operands, *scratch, out=...)`.
        self.outputs = outputs
        self.scratch = scratch  # Cast operands, staged outputs, and the workspace.
        self.cleans = cleans  # Positions in outputs + scratch that must be zeroed first.
        self.several = several  # Whether the outputs come as a tuple.
        self.placement = placement
        self.built_in = built_in  # Whether it is declared `inline`.
        self.on_host = on_host  # Whether the implementation takes NumPy arrays.
        self.as_defined = (
            as_defined  # Whether that is the kernel's first, on the operands as they are.
        )
        self.gates = gates
        self.check = check
        self.by_block = by_block  # As `by_block(*pieces, out=piece)`.
        self.spread = spread  # In place of `call`, to use the free workers.
        # Whether the short launch path can take it, and whether `call` takes `out` by position.
        self.simple = len(outputs) == 1 and not (several or scratch or cleans or spread)
        self.by_position = self.simple and takes_out_by_position(call)
        # The rest is the cache's.
        self.key: Hashable = None
        self.nbytes = 0
        self.tie: Tie | None = None

    def fitted(self, operands: list[Layout], out: Layout) -> "Binding | None":
        """A binding for other layouts of its family, unless they are large enough to share."""
        layouts, nbytes = [*operands, out], 0
        for layout in layouts:
            nbytes += layout.nbytes
        label = Label(self.label.name, "kernel", layouts, nbytes)
        if tiles.effort(label) >= tiles.SHARED_BYTES:
            return None
        return Binding(
            label,
            self.call.resized(out.size) if type(self.call) is Direct else self.call,
            (out,),
            (),
            (),
            False,
            placement=self.placement,
            built_in=self.built_in,
            on_host=self.on_host,
            as_defined=self.as_defined,
            gates=self.gates,
            check=self.check,
            by_block=self.by_block,
            spread=None,
        )


class PlanCache(PlanIndex):
    """A device's plans, as `device.plans`. The least recently used goes first."""

    def __init__(self, capacity: int = 1024, most_bytes: float = 32 << 20) -> None:
        self._capacity = at_least(0, "The plan cache's size", capacity)
        self._most_bytes = most_bytes  # Of the arrays and strings among the plans' attributes.
        self._families: dict[Hashable, Binding] = {}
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
        binding = self.by_key.get(key)
        if binding is not None:
            self.stamp(binding, True)
        elif (binding := self.fit(key)) is None:
            self._lock.call(self._count_miss)
        return binding

    def fit(self, key: Any) -> Binding | None:
        """A new binding for a key that has missed, if one of its family has been planned."""
        found = family_of(key) if self._families and key is not None else None
        if found is None:
            return None
        family, widest, operands = found
        like = self._families.get(family)
        if like is None:
            return None
        out, dtype = key[1], like.outputs[0].dtype
        if out is None:
            same = widest.contiguous and widest.dtype == dtype
            out = widest if same else layout_of(widest.shape, dtype)
        binding = like.fitted(operands, out)
        if binding is not None:
            binding.key = key
            self._lock.call(self._add_missed, binding)
        return binding

    def found_family(self, key: Any, binding: Binding) -> None:
        """Let an elementwise op's cached binding serve others of its family."""
        found = family_of(key) if binding.simple and key in self.by_key else None
        if found is not None and found[1].shape == binding.outputs[0].shape:
            if len(self._families) >= self._capacity:
                self._families.clear()
            self._families[found[0]] = binding

    def keep(self, key: Hashable, binding: Binding, objects: Sequence[object], nbytes: int) -> None:
        """Cache it while the objects live, unless `key` is None. Its attributes take `nbytes`."""
        if objects:
            drop = functools.partial(_drop, weakref.ref(self), weakref.ref(binding))
            binding.tie = Tie(objects, drop)
            binding.needs = binding.tie.references
        if key is not None and nbytes <= self._most_bytes:
            binding.key, binding.nbytes = key, nbytes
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

    def _add_missed(self, binding: Binding) -> list[Binding]:
        self._count_miss()
        return self._add(binding)

    def _add(self, binding: Binding) -> list[Binding]:
        if binding.key not in self.by_key:
            self.stamp(binding, False)
            heapq.heappush(self._by_age, (binding.last_use, binding))
            self.by_key[binding.key] = binding
            self._nbytes += binding.nbytes
        return self._evict(self._capacity)

    def _remove(self, binding: Binding) -> None:
        by_age = [each for each in self._by_age if each[1] is not binding]
        self._nbytes -= binding.nbytes * (len(self._by_age) - len(by_age))
        heapq.heapify(by_age)
        self._by_age = by_age

    def _evict(self, down_to: int) -> list[Binding]:
        """Returns them, so that their release hooks run outside the lock."""
        evicted = []
        if not down_to:
            self._families.clear()
        while self._by_age and (len(self._by_age) > down_to or self._nbytes > self._most_bytes):
            stamp, binding = self._by_age[0]
            if stamp == binding.last_use or not down_to:
                self.discard(binding)
                self._nbytes -= binding.nbytes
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
