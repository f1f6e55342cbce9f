"""A graph's steps, and the work that is done for each of them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, final

from millstream.base.sites import Site
from millstream.kernels.definition import Definition
from millstream.kernels.graphs.ambient import Settings
from millstream.kernels.graphs.program import Anchor, LaneName
from millstream.kernels.graphs.replay.interpreter import Run
from millstream.kernels.graphs.replay.table import ArrayTable
from millstream.kernels.launch.core import Binding
from millstream.kernels.loops.machine import Recipe, Routine
from millstream.memory.buffer import Buffer
from millstream.memory.core import Dependents, DynamicOutput, Lease, Owner, Pending, Placed
from millstream.memory.layout import Layout
from millstream.memory.outline import Outline
from millstream.streams.core import BaseStream
from millstream.streams.engine.core import Gate
from millstream.tracing.record.records import Label

_Kind: TypeAlias = Literal["argument", "captured", "temporary", "dynamic", "constant"]
_Items = TypeVar("_Items", bound=tuple[Any, ...])

@final
class Base:
    """Memory that views are taken of.

    A call passes an `argument` and allocates a `temporary`, which is an output if it is returned. A
    `dynamic` one is allocated by its step. A `captured` one, and a `constant`, serve every call.
    """

    kind: _Kind
    external: bool  # Whether the caller has it before the call.
    layout: Layout | None  # Of all of it, if that is known.
    buffer: Buffer | None  # For a captured one, any view of it.
    anchor: Anchor | None  # For one that serves every call.
    alignment: int  # What its address is a multiple of.
    aliases: tuple[Base, ...]  # They may share its bytes.

    # These are as the latest `survey` found them.
    first: int  # The positions of the first and the last step that use it.
    last: int
    uses: int
    writers: int
    stream: int  # Negative if it is used on several.
    has_records: bool  # Whether any view of it has a structured dtype.
    ends_unread: bool  # Whether its last use is a write.
    is_overwritten: bool  # Whether all of it is written right after another write.

    # These are set by `house`.
    home: Base | None  # The arena, and its own offset in that.
    shift: int
    def __init__(
        self, kind: _Kind, layout: Layout | None, buffer: Buffer | None = None, alignment: int = 64
    ) -> None: ...
    @staticmethod
    def scratch() -> Base:
        """Stands for the memory in which the thread that runs a tile keeps what is private."""
    @property
    def root(self) -> View: ...

@final
class View:
    """Elements of a base. A chain of views of known shape is folded into one as it is recorded."""

    base: Base
    layout: Layout | None
    offset: int
    chain: Pending | None  # The way from a base of unknown shape.
    def __init__(
        self, base: Base, layout: Layout | None, offset: int = 0, chain: Pending | None = None
    ) -> None: ...
    def overlaps(self, other: View) -> bool:
        """Whether they may share a byte."""

class GraphStep:
    label: Label
    nbytes: int  # Its label's, which may not have been made yet.
    site: Site
    stream: int  # Which of the recorded streams it was on.
    lane: LaneName | None
    operands: tuple[Any, ...]  # Views and scalars.
    outs: tuple[View, ...]
    written: tuple[int, ...]  # The positions of the operands that it changes in place.
    adds: bool  # Whether it adds to what its outputs hold.
    effects: bool  # Whether it may do more than fill its outputs, as a user's kernel may.
    waits: bool  # Whether its stream has waited for another since its last such step.
    gates: tuple[Gate, ...]
    settings: Settings  # What the function has set, such as `np.errstate`.
    shares: tuple[int, ...]  # The ids of the objects among its attributes that may have state.
    late: bool  # Whether each replay makes it anew from buffers, as an eager call would be.
    def __init__(
        self,
        *,
        label: Label,
        site: Site,
        stream: int,
        operands: Sequence[Any] = (),
        outs: Sequence[View] = (),
        effects: bool = False,
        waits: bool = False,
        gates: tuple[Gate, ...] = (),
        settings: Settings = ...,
    ) -> None: ...
    @property
    def reads(self) -> list[View]: ...
    @property
    def writes(self) -> list[View]: ...
    @property
    def lent(self) -> list[View]:
        """The views that a user's code gets, and may keep."""
    @property
    def sources(self) -> list[Base]:
        """Those that it reads."""
    @property
    def targets(self) -> list[Base]:
        """Those that it writes."""
    @property
    def replaced(self) -> list[Base]:
        """Those of its targets that it writes all of, and that are not external."""
    def conflicts(self, other: GraphStep, unless_same: bool = False) -> bool:
        """Whether one writes what the other uses. With `unless_same`, other than by one view."""
    def wrap(self, function: Any) -> Any:
        """The function, under its settings."""
    def blame(self, error: BaseException) -> None: ...

@final
class KernelStep(GraphStep):
    """A kernel whose plan is known."""

    kernel: Definition
    binding: Binding
    attributes: Mapping[str, Any] | None  # Its plan may hold these only weakly.
    scratch: tuple[View, ...]
    cleans: tuple[View, ...]  # What must be zeroed first, until a step is inserted for that.

@final
class PlaceholderLease(Lease):
    """A lease of memory that only replays will have."""

    stands_for: Base
    graph: str
    expired: bool

class Tape:
    """The part of a recorder that a cached launch needs. A subclass has `capture` and `add`."""

    name: str
    steps: list[GraphStep]
    streams: dict[BaseStream, int]
    captured: dict[Lease | Pending, Base]
    def __init__(
        self, name: str, context: Owner, dependents: Dependents, placeholder: type[Buffer]
    ) -> None: ...
    def placeholders(self) -> list[Any]:
        """Those that something still refers to."""
    def lease_for(self, base: Base) -> PlaceholderLease: ...
    def known(self, base: Base) -> Buffer:
        """A placeholder for all of it."""
    def result(self, kernel: Definition, layout: Layout) -> Buffer: ...
    def view(self, buffer: Buffer) -> View:
        """It captures a buffer that is no placeholder."""
    def number_of(self, stream: BaseStream) -> int: ...
    def settings(self) -> Settings:
        """The context variables that the function has set so far."""
    def launch(
        self,
        kernel: Definition,
        binding: Binding,
        stream: BaseStream,
        operands: tuple[Any, ...],
        out: Buffer | None,
        site: Site,
    ) -> Buffer | None:
        """Record a simple launch of an op, and return its output. None if it needs a request."""
    def kernel_step(
        self,
        kernel: Definition,
        binding: Binding,
        stream: BaseStream,
        operands: tuple[Any, ...],
        outs: tuple[Buffer, ...],
        site: Site,
    ) -> KernelStep: ...

def declared(steps: list[GraphStep]) -> tuple[list[View], list[View]]:
    """What they read of external bases before they have written it, and what they write."""

def survey(steps: list[GraphStep]) -> list[Base]:
    """The bases in use, in the order of their first use. It notes on each how it is used."""

def rename(steps: list[GraphStep], names: dict[Base, Base]) -> None: ...
def renamed(operands: _Items, names: dict[Base, Base]) -> _Items: ...
def without_repeats(
    steps: list[GraphStep], returned: set[Base]
) -> tuple[list[GraphStep], list[GraphStep], dict[Base, Base]]:
    """The steps that are kept, those that are dropped, and what stands for the latter's outputs."""

def house(
    bases: list[Base], alignment: int, may_follow: Callable[[Base, Base], bool] | None
) -> tuple[int, int]:
    """Give surveyed temporaries one home. Returns its size, and what they would take apart.

    `may_follow(base, earlier)` is asked before one takes the place that the other has left.
    """

@final
class Listing:
    """Lays steps out as nests. It must be kept for as long as their routines are."""

    def __init__(
        self,
        origin_of: Callable[[Base], int],
        copies_of: Callable[[GraphStep], list[tuple[Recipe, object, View]] | None],
    ) -> None: ...
    def extend(self, routine: Routine, steps: list[GraphStep], start: int) -> int:
        """Add the steps from `start` on. Returns the position of the first that has no loops."""
    def add(
        self,
        routine: Routine,
        step: GraphStep,
        recipe: Recipe,
        operands: tuple[Any, ...],
        out: View,
        is_tile: bool,
    ) -> bool:
        """False if the recipe has declined."""

@final
class DynamicBases:
    """Where one replay has its bases of dynamic shape.

    Only those that something outside its task will use have to exist when it is submitted.
    """

    def __init__(self, owner: Owner) -> None: ...
    def adopt(self, base: Base, buffer: Buffer) -> None:
        """The base is a buffer that something else fills."""
    def output(self, base: Base, outline: Outline) -> DynamicOutput: ...
    def release(self, bases: Iterable[Base]) -> None: ...

@final
class LateStep:
    """A step of dynamic shape, in the form that a replay calls."""

    def __init__(
        self,
        step: GraphStep,
        table: ArrayTable,
        lent: Collection[Base],
        spent: Sequence[Base] | None,
        fill: Callable[[Sequence[Placed]], None] | None = None,
    ) -> None:
        """`spent` has the bases that no later step uses. It is None if nothing is to be freed yet.

        A step that is no kernel has a `fill`, which gets the places of its outputs.
        """
    def __call__(self, arrays: list[Any], run: Run) -> None: ...
