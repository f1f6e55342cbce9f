"""What a recorded function does: steps, in order, on views of memory that is yet to be bound."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import attrs

from millstream.base.sites import Site, quote
from millstream.kernels.definition import Definition
from millstream.kernels.graphs.ambient import Settings, under
from millstream.kernels.loops import tiles
from millstream.kernels.plans.cache import Binding, PlanCache
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.memory.history.byteset import overlap
from millstream.memory.layout import Layout, layout_of
from millstream.memory.pending import Pending
from millstream.memory.spec import Shape
from millstream.streams.engine.core import Gate
from millstream.streams.engine.failure import add_note
from millstream.tracing.record.records import Label


@attrs.define(eq=False)
class Base:
    """Memory that views are taken of.

    A call passes an `argument` and allocates a `temporary`, which is an output if it is returned. A
    `dynamic` one is allocated by its step. A `captured` one, and a `constant`, serve every call.
    """

    kind: Literal["argument", "captured", "temporary", "dynamic", "constant"]
    layout: Layout | None  # Of all of it, if that is known.
    buffer: Buffer | None = None  # For a captured one, any view of it.
    values: HostArray | None = None  # For a constant.
    alignment: int = 64  # What the address of an argument or a temporary is a multiple of.
    aliases: list["Base"] = attrs.field(factory=list, repr=False)  # They may share its bytes.

    @property
    def external(self) -> bool:
        """Whether the caller has it before the call."""
        return self.kind in ("argument", "captured")

    @property
    def root(self) -> "View":
        return View(self, self.layout)


class View(NamedTuple):
    """Elements of a base. A chain of views of known shape is folded into one as it is recorded."""

    base: Base
    layout: Layout | None
    offset: int = 0
    chain: Pending | None = None  # The way from a base of unknown shape.

    @property
    def whole(self) -> bool:
        """Whether it is known to hold every byte of its base."""
        own, all_of_it = self.layout, self.base.layout
        return (
            own is not None
            and all_of_it is not None
            and own.nbytes == all_of_it.nbytes
            and not own.repeats
        )

    def overlaps(self, other: "View") -> bool:
        """Whether they may share a byte."""
        if self.base is not other.base:
            return other.base in self.base.aliases
        if self.layout is None or other.layout is None:
            return True
        return overlap(self.layout, other.layout, other.offset - self.offset)


Rewrite = Callable[[View], View]

LaneName = tuple[str, int, int]
"""Its role, the recorded stream whose steps it takes, and its number among those."""

MAIN: LaneName = ("branch", 0, 0)


@attrs.define(eq=False, kw_only=True)
class GraphStep:
    label: Label
    site: Site
    stream: int  # Which of the recorded streams it was on.
    lane: LaneName | None = None
    operands: Sequence[Any] = ()  # Views and scalars.
    outs: Sequence[View] = ()
    written: Sequence[int] = ()  # The positions of the operands that it changes in place.
    adds: bool = False  # Whether it adds to what its outputs hold.
    effects: bool = False  # Whether it may do more than fill its outputs, as a user's kernel may.
    waits: bool = False  # Whether its stream has waited for another since its last such step.
    gates: Sequence[Gate] = ()
    settings: Settings = attrs.field(factory=dict)  # What the function set, such as `np.errstate`.
    shares: Sequence[int] = ()  # The ids of the objects among its attributes that may have state.

    @property
    def late(self) -> bool:
        """Whether each replay makes it anew from buffers, as an eager call would be."""
        return any(out.layout is None for out in self.outs)

    @property
    def reads(self) -> list[View]:
        found = [each for each in self.operands if type(each) is View]
        # A view of unknown shape stands for its whole buffer, which writing it must not heal.
        return found + [out for out in self.outs if self.adds or out.layout is None]

    @property
    def writes(self) -> list[View]:
        return [*(self.operands[place] for place in self.written), *self.outs]

    @property
    def lent(self) -> list[View]:
        """The views that a user's code gets, and may keep."""
        return []

    def rewrite(self, change: Rewrite) -> None:
        self.operands = [change(each) if type(each) is View else each for each in self.operands]
        self.outs = [change(out) for out in self.outs]

    def wrap(self, function: Any) -> Any:
        return under(self.settings, function) if self.settings else function

    def blame(self, error: BaseException) -> None:
        note = f"in {self.label.name!r} of a graph, recorded at {quote(self.site)}"
        if note not in getattr(error, "__notes__", ()):
            add_note(error, note)


@attrs.define(eq=False, kw_only=True)
class KernelStep(GraphStep):
    """A kernel whose plan is known."""

    kernel: Definition
    binding: Binding
    attributes: Mapping[str, Any]
    scratch: Sequence[View] = ()
    cleans: Sequence[View] = ()  # What must be zeroed first, until a step is inserted for that.

    @property
    def writes(self) -> list[View]:
        return [*super().writes, *self.scratch]

    @property
    def lent(self) -> list[View]:
        return [] if self.kernel.pure else [*self.reads, *self.writes]

    def rewrite(self, change: Rewrite) -> None:
        super().rewrite(change)
        self.scratch = [change(each) for each in self.scratch]
        self.cleans = [change(each) for each in self.cleans]


@attrs.define(eq=False, kw_only=True)
class DynamicStep(GraphStep):
    """A kernel that is planned in each replay, since a shape is dynamic."""

    kernel: Definition
    attributes: Mapping[str, Any]
    plans: PlanCache | None
    allocates: bool  # Whether it makes its outputs, rather than being given them.

    @property
    def lent(self) -> list[View]:
        return [] if self.kernel.pure else [*self.reads, *self.writes]

    @property
    def late(self) -> bool:
        return True


@attrs.define(eq=False, kw_only=True)
class CollectiveStep(GraphStep):
    collective: Any
    keywords: Mapping[str, Any]
    count: int  # How many arguments a rank that sends nothing is to pass, as None.
    has_counts: bool  # Whether its last operand is `counts=`.
    allocates: bool

    @property
    def late(self) -> bool:
        return True


@attrs.define(eq=False, kw_only=True)
class CleanStep(GraphStep):
    """Zeroes its outputs."""


@attrs.define(eq=False, kw_only=True)
class CopyStep(GraphStep):
    """Copies each operand to its output, which is either the very same view or apart from all."""


@attrs.define(eq=False, kw_only=True)
class UploadStep(GraphStep):
    values: HostArray


@attrs.define(eq=False, kw_only=True)
class FusedStep(GraphStep):
    """Elementwise calls of one shape, run a block at a time.

    What only they use never leaves the cache: each thread keeps one block of it, in `scratch`.
    """

    members: list[KernelStep]
    block: int  # In elements.
    threads: int  # The most threads that may work on it.
    private: dict[Base, int]  # Where in a thread's scratch the block of each such base is.
    scratch: View  # Bytes, a row for each thread.

    @property
    def reads(self) -> list[View]:
        found: list[View] = []
        written: set[View] = set()
        for member in self.members:
            found += [view for view in member.reads if view not in written]
            written.update(member.outs)
        return list(dict.fromkeys(found))

    @property
    def writes(self) -> list[View]:
        outs = [out for member in self.members for out in member.outs]
        return [*dict.fromkeys(out for out in outs if out.base not in self.private), self.scratch]

    @property
    def lent(self) -> list[View]:
        return [view for member in self.members for view in member.lent]

    def rewrite(self, change: Rewrite) -> None:
        for member in self.members:
            member.rewrite(change)
        self.scratch = change(self.scratch)

    @property
    def row(self) -> int:
        """The size of one thread's scratch."""
        assert self.scratch.layout is not None
        return self.scratch.layout.nbytes // self.threads

    def layouts(self) -> dict[View, Layout]:
        """Of all that the members use."""
        views = [view for member in self.members for view in (*member.reads, *member.outs)]
        return {view: view.layout for view in views if view.layout is not None}

    def aligned(self) -> dict[View, Layout]:
        """What isn't private, broadcast to one shape of as few axes as will do."""
        shared = {v: layout for v, layout in self.layouts().items() if v.base not in self.private}
        shape = self.members[0].binding.outputs[0].shape
        return dict(zip(shared, tiles.align([*shared.values()], shape), strict=True))

    def block_of(self, base: Base, thread: int, shape: Shape) -> View:
        """Where a thread keeps its block of a private base."""
        assert base.layout is not None
        offset = self.scratch.offset + thread * self.row + self.private[base]
        return View(self.scratch.base, layout_of(shape, base.layout.dtype), offset)


@attrs.define(eq=False)
class Segment:
    """Steps that run in a row, as one task of a lane."""

    steps: list[GraphStep]
    lane: LaneName = MAIN
    after: list["Segment"] = attrs.field(factory=list)  # On other lanes.
    # The position of the last step on each lane that it comes after.
    clock: dict[LaneName, int] = attrs.field(factory=dict)


@attrs.define(eq=False)
class Program:
    arguments: list[Base]
    steps: list[GraphStep]
    results: list[View]
    on_host: bool  # Whether the device's arrays are NumPy's.
    asynchronous: bool
    threads: int  # How many threads may share a step.
    # The steps again, in the same order on each lane. None if they all run in a row.
    segments: list[Segment] | None = None

    @property
    def returned(self) -> set[Base]:
        return {view.base for view in self.results}

    @property
    def lent(self) -> set[Base]:
        """Those that share memory with no other, since a user's kernel may keep an array of one."""
        return {view.base for step in self.steps for view in step.lent}

    @property
    def communicates(self) -> bool:
        return any(isinstance(step, CollectiveStep) for step in self.steps)

    @property
    def interleaved(self) -> bool:
        """Whether collectives are on several streams, so that a later one may have to go first.

        A step then must not be made to wait with another, which might be waiting for that one.
        """
        return len({step.stream for step in self.steps if isinstance(step, CollectiveStep)}) > 1

    def bases(self) -> list[Base]:
        """Those in use, in the order of their first use."""
        views = [view for step in self.steps for view in (*step.reads, *step.writes)]
        return list(dict.fromkeys(view.base for view in (*views, *self.results)))

    def writers(self) -> Counter[Base]:
        """How many times each base is written to."""
        return Counter(view.base for step in self.steps for view in step.writes)

    def rewrite(self, change: Rewrite) -> None:
        for step in self.steps:
            step.rewrite(change)
        self.results = [change(view) for view in self.results]


def total_label(name: str, views: Sequence[View], category: Any = "kernel") -> Label:
    layouts = [view.layout for view in views if view.layout is not None]
    return Label(name, category, layouts, sum(layout.nbytes for layout in layouts))


def lane_title(lane: LaneName) -> str:
    role, stream, number = lane
    return f"{role}{number + 1 if role == 'branch' else ''}{f'.{stream + 1}' if stream else ''}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(steps: Sequence[GraphStep], most: int = 8) -> str:
    names = ", ".join(step.label.name for step in steps[:most])
    return names if len(steps) <= most else f"{names} and {len(steps) - most} more"
