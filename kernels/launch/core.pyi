"""Launching a kernel whose plan is known."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, final

from millstream.base.sites import Site
from millstream.kernels.definition import Definition
from millstream.kernels.launch.call import KernelCall
from millstream.kernels.loops.machine import Recipe
from millstream.kernels.plans.cache import PlanCache
from millstream.kernels.plans.family import Family
from millstream.kernels.plans.ties import Tie
from millstream.memory.buffer import Buffer
from millstream.memory.core import Operator
from millstream.memory.layout import Layout
from millstream.memory.outline import Outline
from millstream.streams.core import BaseStream
from millstream.streams.engine.core import Gate, Outcome
from millstream.streams.engine.work import Placement
from millstream.streams.task import Task
from millstream.tracing.record.records import Label

CHEAP_ELEMENTS: int
"""A built-in kernel on arrays no larger takes a few microseconds: less than queueing it would."""

def placement_of(cheap: bool, built_in: bool, native: bool, nbytes: int) -> Placement: ...
def takes_out_by_position(function: object) -> bool:
    """A ufunc is a tenth faster when it is given its output so. Another function may ask for it."""

@final
class Binding:
    """A plan fitted to one signature: all that a launch needs but its memory.

    The cache and each unfinished launch hold it, and the plan is released when the last lets go.
    """

    call: Any  # As `call(*operands, *scratch, out=...)`.
    outputs: tuple[Layout, ...]
    scratch: tuple[Layout, ...]  # Cast operands, staged outputs, and the workspace.
    cleans: tuple[int, ...]  # Positions in outputs + scratch that must be zeroed first.
    several: bool  # Whether the outputs come as a tuple.
    built_in: bool  # Whether it is declared `inline`.
    on_host: bool  # Whether the implementation takes NumPy arrays.
    placement: Placement
    check: Callable[..., object] | None
    recipe: Recipe | None  # Its loops, which are run in place of `call` wherever they can be.
    family: Family | None  # If its plan serves other lengths too.
    by_block: Callable[..., object] | None  # As `by_block(*pieces, out=piece)`.
    nbytes: int
    weight: int  # See `tiles.weight`.

    # The rest is the cache's.
    key: Hashable
    tie: Tie | None
    needs: tuple[weakref.ref[object], ...]  # A launch keeps these alive until it has ended.
    kept_bytes: int
    last_use: int
    def __init__(
        self,
        name: str,
        call: Callable[..., object],
        layouts: Sequence[Layout],
        outputs: tuple[Layout, ...],
        scratch: tuple[Layout, ...],
        cleans: tuple[int, ...],
        several: bool,
        *,
        built_in: bool,
        alone: bool,
        backed_off: bool,
        on_host: bool,
        gates: tuple[Gate, ...],
        check: Callable[..., object] | None,
        recipe: Recipe | None,
        family: Family | None,
        by_block: Callable[..., object] | None,
        threads: int,
        weight: int,
    ) -> None:
        """`layouts` has the operands' and then the outputs'. `threads` may share a large launch."""
    @property
    def label(self) -> Label: ...

class PlanIndex:
    """The part of a `PlanCache` that a hit needs, which takes no lock.

    A family is all the launches of an op that differ only in lengths and strides. One binding
    serves them all, so they need no planning and take no room in the cache.
    """

    by_key: dict[Hashable, Binding]
    hits: int
    @property
    def families(self) -> int: ...
    def stamp(self, binding: Binding, is_hit: bool) -> None:
        """Make it the most recently used."""

    def discard(self, binding: Binding) -> None:
        """No later launch finds it."""

    def found_family(self, binding: Binding) -> None:
        """Let an op's cached binding serve its family, if it can."""

    def remember(self, call: BaseDynamicCall, operands: tuple[Any, ...], has_out: bool) -> None:
        """Let it serve later calls whose operands have the same outlines. It must suit them all."""

    def forget_families(self) -> None:
        """And the dynamic calls."""

    def fit(self, key: Hashable) -> Binding | None:
        """A new binding for this key, if its family has one."""

class Launcher(Operator):
    """The two ways to launch a kernel. A subclass has `resolve`, `_stream_for` and `_request`."""

    token: object  # Stands for it in plan keys, until its implementations change.
    arguments: Callable[..., tuple[Sequence[Any], dict[str, Any]]] | None
    spellings: dict[Hashable, Any] | None
    """What `resolve` has made of earlier calls, if that may be remembered.

    It then goes only by a buffer's dtype and number of axes, and by whether it is a scalar, empty
    or in C order, or else by its outline. With `reads_lengths`, it may go by all of the layout.
    """
    reads_lengths: bool
    view: Callable[..., Buffer | None] | None
    """Gives what a call with no `out=` returns in place of a launch's output, or else None."""
    may_alias: bool  # Whether its plan copes with an output that overlaps an operand.
    plain: bool  # Whether a launch needs nothing but a cached plan and its one output.
    bounded: bool  # Whether its plan gives only an upper bound of each output.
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
    made: Buffer | tuple[Buffer, ...] | None,
    site: Site,
    outcome: Outcome | None,
    call: KernelCall | None = None,
) -> Any:
    """Allocate unless it is `made`, submit, and return the output.

    `call` has whatever else the launch needs."""

class BaseDynamicCall:
    """What a launch of dynamic shape reads of its call. A subclass has `bind` and `general_run`."""

    kernel: Definition
    plans: PlanCache
    name: str
    options: Hashable  # Its attributes, as they stand in a plan's key.
    gates: tuple[Gate, ...]
    several: bool  # Whether the outputs come as a tuple.
    is_usual: bool  # Whether it is a built-in op's, and its plan goes only by its layouts.
    binds_at_submit: bool  # Whether its plan depends on no shape or value that is to come.
    outlines: tuple[Outline, ...]
    """What is certain of each output that a launch allocates. With `out=`, there are none."""
    number: Layout | None
    """Set, in place of an outline, if the result is sure to be one number. It is then allocated at
    submit, so that what is computed from a reduction of a dynamic shape has a known shape again."""

@final
class DynamicLaunch:
    """A task, or a step of a replay, that finds its plan and its memory when it runs."""

    def let_go(self) -> None:
        """Of its memory and its plan, as a task does when it ends."""

def places_of(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Each buffer's place, and each number as it is."""

def start_dynamic(
    call: BaseDynamicCall,
    binding: Binding | None,
    stream: BaseStream,
    operands: tuple[Any, ...],
    outs: tuple[Buffer, ...] | None,
    site: Site,
    outcome: Outcome | None,
    request: KernelCall | None = None,
) -> Any:
    """As `start`. It has a binding if the call `binds_at_submit`."""
