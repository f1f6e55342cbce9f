"""The engine's vocabulary, and `Work`: what a task does, unless it is a plain call or a launch."""

import enum
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Final

from millstream.memory.core import Region
from millstream.tracing.record import records
from millstream.tracing.record.records import Label

if TYPE_CHECKING:
    from millstream.streams.engine.core import Executor, Gate, Node, Outcome
    from millstream.streams.engine.failure import Failure

PENDING: Final = object()
"""Returned by `Work.run` when the task is to end later, by `Engine.resolve`. It holds no thread."""


NOT_YET: Final = -1
"""In place of a time."""


class State(enum.IntEnum):
    """Where a task is in its life. Those from `SUCCEEDED` on are final."""

    QUEUED = enum.auto()
    DROPPED = enum.auto()  # Cancelled before it started. It keeps its place until its turn.
    RUNNING = enum.auto()  # A thread has it in hand.
    SUSPENDED = enum.auto()  # It keeps its place but no thread, until it is resolved.
    ISSUED = enum.auto()  # An asynchronous device has it, and has yet to complete it.
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()
    SKIPPED = enum.auto()
    CANCELLED = enum.auto()
    DISCARDED = enum.auto()  # It was dropped, and its turn has come.

    @property
    def word(self) -> records.State:
        """As traces have it."""
        return _WORDS[self]


QUEUED, DROPPED, RUNNING, SUSPENDED, ISSUED, SUCCEEDED, FAILED, SKIPPED, CANCELLED, DISCARDED = (
    tuple(State)
)

_WORDS: dict[State, records.State] = {
    **dict.fromkeys([QUEUED, DROPPED], "queued"),
    **dict.fromkeys([RUNNING, SUSPENDED, ISSUED], "running"),
    **dict.fromkeys([CANCELLED, DISCARDED], "cancelled"),
    SUCCEEDED: "ok",
    FAILED: "failed",
    SKIPPED: "skipped",
}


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

    inputs: Sequence["Outcome"] = ()
    """It comes after these, and shares their failures."""
    gates: Sequence["Gate"] = ()
    executor: "Executor | None" = None
    """From `set_apart`, if another than its lane's is to run it."""
    exempt = False
    """No limit on tasks refuses it, and its data order it even under explicit ordering."""

    def __init__(
        self,
        label: Label,
        kind: Kind,
        placement: Placement,
        reads: Sequence[Region] = (),
        writes: Sequence[Region] = (),
    ) -> None:
        self.label = label  # For traces and reports alone.
        self.kind = kind
        self.placement = placement
        self.nbytes = label.nbytes  # Its weight in a stream's backlog.
        self.reads = reads
        self.writes = writes  # A region that is changed in place is in both.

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

    def guest(self) -> tuple[object, int] | None:
        """If it runs on a caller's executor: that, and its thread there, or 0 if it has none."""
        return None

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
