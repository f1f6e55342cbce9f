"""What the engine runs. Kernels, functions, copies and collectives are each a kind of `Work`."""

import enum
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Final

from millstream.memory.history import Region
from millstream.tracing.records import Label

if TYPE_CHECKING:
    from millstream.streams.engine.failure import Failure
    from millstream.streams.engine.gate import Gate
    from millstream.streams.engine.node import Node, Outcome
    from millstream.streams.engine.roles import Executor

PENDING: Final = object()
"""Returned by `Work.run` when the task is to end later, by `Engine.resolve`. It holds no thread."""


class Kind(enum.IntEnum):
    """What a task is for. Those from `RECORD` on are the runtime's own markers."""

    KERNEL = enum.auto()
    COPY = enum.auto()
    FUNCTION = enum.auto()
    BORROW = enum.auto()
    COLLECTIVE = enum.auto()
    FORK = enum.auto()  # A replay whose steps run on branches.
    RECORD = enum.auto()
    WAIT = enum.auto()
    POOL = enum.auto()  # Stands for the last users of memory that the pool has handed on.
    HOLD = enum.auto()  # Stays open until it is resolved, and keeps no device from closing.
    HELPER = enum.auto()  # A share of a running task's work.


class Placement(enum.IntEnum):
    """Where work may run. An asynchronous device only issues the first three."""

    SPOT = enum.auto()  # The device's own, and quicker than waking a worker: any thread will do.
    BRIEF = enum.auto()  # The device's own, and on a GPU no longer than its launch.
    DEVICE = enum.auto()  # The device's own.
    LOOP = enum.auto()  # It only starts something, and running it twice does no harm.
    WORKER = enum.auto()  # Code of the host's, which may block.


class Work:
    """What a task does. It doesn't change between submit and `release`.

    It holds native arrays and regions, but no buffer, so that a queued task keeps no memory from
    being reused in order.
    """

    __slots__ = (
        *("executor", "exempt", "gates", "inputs", "kind", "label", "nbytes", "placement", "reads"),
        "writes",
    )

    def __init__(
        self,
        label: Label,
        kind: Kind,
        placement: Placement,
        reads: Sequence[Region] = (),
        writes: Sequence[Region] = (),
    ) -> None:
        self.declare(label, kind, placement, reads, writes)

    def declare(
        self,
        label: Label,
        kind: Kind,
        placement: Placement,
        reads: Sequence[Region],
        writes: Sequence[Region],
    ) -> None:
        """`__init__` as a method, which a compiled subclass can call in C."""
        self.label = label  # For traces and reports alone.
        self.kind = kind
        self.placement = placement
        self.nbytes = label.nbytes  # Its weight in a stream's backlog.
        self.reads = reads
        self.writes = writes  # A region that is changed in place is in both.
        self.inputs: Sequence[Outcome] = ()  # It comes after these, and shares their failures.
        self.gates: Sequence[Gate] = ()
        self.executor: Executor | None = None  # From `set_apart`, if not its lane's is to run it.
        # The host's own reads are ordered by their data even under explicit ordering.
        self.exempt = False

    def run(self, node: "Node") -> object:
        """Returns the result, or PENDING. A marker has nothing to do."""
        return None

    def release(self) -> None:
        """The task has ended, whether it ran or not. A traceback may keep this object for long."""

    def forgo(self, node: "Node", failure: "Failure") -> None:
        """It was cancelled or skipped, and will never run. On any thread, perhaps twice."""

    def interrupt(self, node: "Node", abandon: bool) -> bool:
        """It was cancelled while running. Returns whether that will end it.

        `abandon` means that its scope is being left, and won't wait for anything but a thread.
        """
        return False

    def blocks(self) -> bool:
        """Whether, though PENDING, it is code on some thread that only its own return can end."""
        return False

    def reads_as_it_writes(self) -> bool:
        """Whether it may read an input after a write of its own. A built-in op acts as if not."""
        return self.kind in (Kind.FUNCTION, Kind.FORK)

    def needs_peers(self) -> bool:
        """Whether it can end only along with tasks of other ranks."""
        return False

    def awaits(self) -> Iterable["Node"]:
        """The tasks that must start before this PENDING work can end, such as its peers'."""
        return ()

    def status(self) -> str | None:
        """For reports, what it is doing if not just running, as in "waits for ranks 1 and 3"."""
        return None


_MARKERS = {kind: Label(kind.name.lower(), "marker") for kind in Kind if kind >= Kind.RECORD}


def marker(kind: Kind) -> Work:
    """A point in a stream's order that does nothing itself."""
    return Work(marker_label(kind), kind, Placement.SPOT)


def marker_label(kind: Kind) -> Label:
    return _MARKERS[kind]
