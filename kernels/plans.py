"""Plans, and the cache that keeps them."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from millstream.base.options import at_least
from millstream.memory.spec import Layout, Spec
from millstream.streams.bridge import logger
from millstream.streams.node import Gate
from millstream.tracing.records import Label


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


@attrs.define(eq=False)
class Binding:
    """A plan fitted to one signature: all that a launch needs but its memory.

    The cache and each unfinished launch hold it, and the plan is released when the last lets go.
    """

    label: Label
    call: Callable[..., Any]  # As `call(*operands, *scratch, out=...)`.
    outputs: tuple[Layout, ...]
    scratch: tuple[Layout, ...]  # Cast operands, staged outputs, and the workspace.
    cleans: tuple[int, ...]  # Positions in outputs + scratch that must be zeroed first.
    several: bool  # Whether the outputs come as a tuple.
    cheap: bool
    inline: bool
    on_host: bool  # Whether the implementation takes NumPy arrays.
    native: bool
    gates: tuple[Gate, ...]
    check: Callable[..., object] | None
    by_block: Callable[..., Any] | None = None  # As `by_block(*pieces, out=piece)`.
    spread: Callable[..., object] | None = None  # In place of `call`, to use the free workers.
    simple: bool = attrs.field(init=False)  # Whether the short launch path can take it.
    key: Hashable = None

    def __attrs_post_init__(self) -> None:
        extras = self.several or self.scratch or self.cleans or self.spread
        self.simple = len(self.outputs) == 1 and not extras


@attrs.frozen
class PlanStatistics:
    hits: int
    misses: int
    size: int
    capacity: int


class PlanCache:
    """A device's plans, as `device.plans`. The least recently used goes first."""

    def __init__(self, capacity: int = 1024) -> None:
        self._capacity = at_least(0, "The plan cache's size", capacity)
        # A hit takes no lock: it reads one dict and reorders the other, each atomically.
        self._by_key: dict[Hashable, Binding] = {}
        self._by_age: OrderedDict[Binding, None] = OrderedDict()
        self._hits = self._misses = 0
        self._lock = threading.RLock()  # Launches of dynamic shape are planned on workers.
        self._releases: set[Callable[[], object]] = set()

    def resize(self, capacity: int) -> None:
        """Keep at most this many plans from now on."""
        self._capacity = at_least(0, "The plan cache's size", capacity)
        self._evict(self._capacity)

    def clear(self) -> None:
        self._evict(0)

    def statistics(self) -> PlanStatistics:
        return PlanStatistics(self._hits, self._misses, len(self._by_key), self._capacity)

    def _hit(self, binding: Binding) -> None:
        self._hits += 1
        try:  # noqa: SIM105 - this is on the launch path, where `suppress` would show.
            self._by_age.move_to_end(binding)
        except KeyError:  # A worker has just evicted it.
            pass

    def _obtain(self, key: Hashable, build: Callable[[], Binding]) -> Binding:
        """The cached binding, or else a new one. A key of None is not cached."""
        binding = self._by_key.get(key)
        if binding is not None:
            self._hit(binding)
            return binding
        self._misses += 1
        binding = build()
        if key is not None:
            binding.key = key
            with self._lock:
                if self._by_key.setdefault(key, binding) is binding:
                    self._by_age[binding] = None
            self._evict(self._capacity)
        return binding

    def _evict(self, down_to: int) -> None:
        evicted = []  # Held until the lock is free, since dropping one runs its release hook.
        with self._lock:
            while len(self._by_age) > down_to:
                evicted.append(self._by_age.popitem(last=False)[0])
                del self._by_key[evicted[-1].key]

    def _release_with(self, binding: Binding, hook: Callable[[], object]) -> None:
        def release() -> None:
            self._releases.discard(finalizer)
            release_plan(hook)

        finalizer = weakref.finalize(binding, release)
        self._releases.add(finalizer)

    def _close(self) -> None:
        """Release every plan, those that prepared launches hold too."""
        self.clear()
        for finalizer in list(self._releases):
            finalizer()


def release_plan(hook: Callable[[], object]) -> None:
    try:
        hook()
    except Exception:
        logger.exception("A plan's release hook failed.")
