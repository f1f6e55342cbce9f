"""What the core runs. Kernels, functions, copies and collectives are each a kind of `Work`."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import Context
from typing import TYPE_CHECKING, Any, Final

from millstream.memory.history import Region
from millstream.tracing.records import Label

if TYPE_CHECKING:
    from millstream.streams.failure import Failure
    from millstream.streams.node import Gate, Node
    from millstream.streams.races import Access

PENDING: Final = object()
"""Returned by `Work.run` when the task is to end later, by `Core.resolve`. It holds no thread."""


class Work:
    """A task's payload and, afterwards, its outcome.

    It holds native arrays and regions, but no buffer, so that a queued task keeps no memory from
    being reused in order. The defaults are on the class, where a launch doesn't pay to set them.
    """

    label: Label
    reads: Sequence[Region] = ()
    writes: Sequence[Region] = ()  # A region that is changed in place is in both.
    inputs: Sequence["Work"] = ()  # The tasks whose results it takes, and so whose failures.
    gates: Sequence["Gate"] = ()

    is_task = True  # False for a marker, which is not counted, owned or cancelled.
    cheap = False  # It is ours, never PENDING, and takes less time than waking a worker would.
    inline = False  # It is quick whenever its arrays are small.
    light = False  # Its `run` only starts something, so it needs no worker.
    native = False  # On an asynchronous device, `run` only issues it.
    exempt = False  # It is ordered by its data even under explicit ordering.
    hides: Sequence["Access"] = ()  # Under explicit ordering, what it displaced in the history.

    context: Context | None = None  # The submitter's, unless it runs inside the submit.
    result: Any = None
    failure: "Failure | None" = None
    # For PENDING work, under the core's lock: it ends when both of these have come.
    suspended = False
    outcome: tuple[object, BaseException | None] | None = None

    def run(self, node: "Node") -> object:
        raise NotImplementedError

    def release(self) -> None:
        """The task has ended, whether it ran or not: drop all but `result` and `failure`."""

    def forgo(self, node: "Node", failure: "Failure") -> None:
        """It was cancelled or skipped, and will never run. Called once, on any thread."""

    def interrupt(self, node: "Node", *, abandon: bool) -> bool:
        """It was cancelled while running. Returns whether that will end it.

        `abandon` means that its scope is being left, and won't wait for anything but a thread.
        """
        return False

    def awaits(self) -> Iterable["Node"]:
        """The tasks that must start before this PENDING work can end, such as its peers'."""
        return ()

    def status(self) -> str | None:
        """For reports, what it is doing if not just running, as in "waits for ranks 1 and 3"."""
        return None


class Marker(Work):
    """A point in a stream's order that does nothing itself."""

    is_task = False
    cheap = native = True

    def __init__(self, label: Label) -> None:
        self.label = label

    def run(self, node: "Node") -> object:
        return None


RECORD: Final = Label("record", "marker")
WAIT: Final = Label("wait", "marker")
POOL: Final = Label("pool", "marker")
HOLD: Final = Label("hold", "marker")


class PoolWait(Marker):
    """Stands for the last users of memory that the pool has handed on."""

    exempt = True
    native = False

    def __init__(self, action: Callable[[], None] | None) -> None:
        super().__init__(POOL)
        self._action = action

    def run(self, node: "Node") -> object:
        if self._action is not None:
            self._action()
        return None
