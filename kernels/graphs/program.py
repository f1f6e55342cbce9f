"""What a recorded function does: steps, in order, on views of memory that is yet to be bound."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from millstream.kernels.graphs.core import Base, GraphStep, KernelStep, View, rename, renamed
from millstream.kernels.launch.core import Binding
from millstream.kernels.launch.dynamic_call import DynamicCall
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.memory.outline import Outline
from millstream.tracing.record.records import Label

LaneName = tuple[str, int, int]
"""Its role, the recorded stream whose steps it takes, and its number among those."""

MAIN: LaneName = ("branch", 0, 0)


class Anchor(NamedTuple):
    """Where a base's memory is. Unlike a buffer, it stays true if the program frees that."""

    segment: Any
    start: int
    array: Any = None  # Of the whole base.

    @classmethod
    def of(cls, root: Buffer) -> "Anchor":
        lease = root.lease
        assert lease.block is not None
        return cls(lease.block.segment, lease.base + root.offset, root.array)


class DynamicStep(GraphStep):
    """A kernel that is planned in each replay, since a shape is dynamic."""

    late = True

    def __init__(
        self, call: DynamicCall, binding: Binding | None, operands: Sequence[object], **common: Any
    ) -> None:
        """It has a binding if that depends on no shape or value that is to come."""
        label = total_label(call.name, [each for each in operands if type(each) is View])
        super().__init__(label=label, gates=call.gates, operands=operands, **common)
        self.call, self.binding, self.kernel = call, binding, call.kernel

    @property
    def lent(self) -> list[View]:
        return [] if self.kernel.pure else [*self.reads, *self.writes]


class CollectiveStep(GraphStep):
    late = True

    def __init__(
        self,
        collective: Any,
        keywords: Mapping[str, Any],
        *,
        count: int,
        has_counts: bool,
        allocates: bool,
        **common: Any,
    ) -> None:
        super().__init__(effects=True, **common)
        self.collective, self.keywords, self.allocates = collective, keywords, allocates
        self.count = count  # How many arguments a rank that sends nothing is to pass, as None.
        self.has_counts = has_counts  # Whether its last operand is `counts=`.


class CleanStep(GraphStep):
    """Zeroes its outputs."""


class CopyStep(GraphStep):
    """Copies each operand to its output, which is either the very same view or apart from all."""


class UploadStep(GraphStep):
    def __init__(self, values: HostArray, **common: Any) -> None:
        super().__init__(**common)
        self.values = values


class FusedStep(GraphStep):
    """Elementwise calls of one shape, run a tile at a time."""

    def __init__(
        self, members: list[KernelStep], threads: int, private: set[Base], **common: Any
    ) -> None:
        super().__init__(**common)
        self.members = members
        self.threads = threads  # The most that may work on it.
        self.private = private  # Only its members use these, so they never leave the cache.
        reads: dict[View, None] = {}
        written: dict[View, None] = {}
        for member in members:
            reads |= {view: None for view in member.reads if view not in written}
            written[member.outs[0]] = None
        self.operands = tuple(view for view in reads if view.base not in private)
        self.outs = tuple(view for view in written if view.base not in private)

    @property
    def lent(self) -> list[View]:
        return [view for member in self.members for view in member.lent]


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
    results: tuple[View, ...]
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
        return {view.base for step in self.steps if step.effects for view in step.lent}

    @property
    def outlines(self) -> dict[Base, Outline]:
        """Of the bases of dynamic shape that its kernels allocate."""
        if not self.has(DynamicStep):
            return {}
        return {
            out.base: outline
            for step in self.steps
            if type(step) is DynamicStep
            for out, outline in zip(step.outs, step.call.outlines, strict=False)
        }

    @property
    def communicates(self) -> bool:
        return self.has(CollectiveStep)

    @property
    def interleaved(self) -> bool:
        """Whether collectives are on several streams, so that a later one may have to go first.

        A step then must not be made to wait with another, which might be waiting for that one.
        """
        return len({step.stream for step in self.steps if type(step) is CollectiveStep}) > 1

    def has(self, *kinds: type) -> bool:
        return not {*map(type, self.steps)}.isdisjoint(kinds)

    def rename(self, names: dict[Base, Base]) -> None:
        rename(self.steps, names)
        self.results = renamed(self.results, names)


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
