"""Launching a kernel whose plan is known."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from millstream.base.sites import Site
from millstream.kernels.launch.call import KernelCall
from millstream.kernels.plans.cache import Binding, PlanCache
from millstream.memory.buffer import Buffer
from millstream.memory.core import Operator
from millstream.streams.core import BaseStream
from millstream.streams.engine.core import Outcome
from millstream.streams.task import Task

class BaseBinding:
    """Holds the fields of a `Binding` that a launch reads."""

    last_use: int
    needs: tuple[weakref.ref[object], ...]  # A launch keeps these alive until it has ended.

class PlanIndex:
    """The part of a `PlanCache` that a hit needs, which takes no lock. A subclass has `fit`."""

    by_key: dict[Hashable, Binding]
    hits: int
    def stamp(self, binding: Binding, is_hit: bool) -> None:
        """Make it the most recently used."""

    def discard(self, binding: Binding) -> None:
        """No later launch finds it."""

class Launcher(Operator):
    """The two ways to launch a kernel. A subclass has `normalize` and `_request`."""

    token: object  # Stands for it in plan keys, until its implementations change.
    arguments: Callable[..., tuple[Sequence[Any], dict[str, Any]]] | None
    arity: int  # Negative if it has none.
    elementwise: bool
    plain: bool  # Whether a launch needs nothing but a cached plan and its one output.
    pure: bool  # Whether it is known only to compute its outputs, and to keep no array.
    scalars: bool  # Whether a new output with no axes is a scalar.
    def __call__(
        self, /, *args: Any, out: Any = None, stream: Any = None, **attributes: Any
    ) -> Any:
        """Submit the kernel, and return its output."""

    def submit_to(
        self,
        stream: BaseStream,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        site: Site,
        plans: PlanCache | None = None,
    ) -> Task:
        """Submit the kernel, and return its task. `plans` is a prepared launch's own cache."""

def start(
    kernel: Launcher,
    binding: Binding,
    stream: BaseStream,
    operands: tuple[Any, ...],
    outs: tuple[Buffer, ...] | None,
    site: Site,
    outcome: Outcome | None,
    call: KernelCall | None = None,
) -> Any:
    """Allocate, submit, and return the output. `call` has whatever else the launch needs."""
