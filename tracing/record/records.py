"""What the runtime hands to a recorder.

Recording must cost next to nothing, so the runtime appends a view of each of its own tasks at
submit. These go on changing as the tasks run, and are read only when a trace is asked for.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias

import attrs

from millstream.base.sites import Site

Category: TypeAlias = Literal["kernel", "function", "copy", "collective", "marker", "annotation"]
"""A marker does no work: it is a recorded event, a wait for one, or a wait that the pool added.

Nor does an annotation: it spans other tasks, as a replay does those on its inner streams.
"""

State: TypeAlias = Literal["queued", "running", "ok", "failed", "skipped", "cancelled"]
Reason: TypeAlias = Literal["data", "event", "pool", "peers"]


@attrs.define(eq=False)
class Label:
    """What a task is. Launches of one plan share a label, so it must not be changed."""

    name: str
    category: Category
    shapes: Sequence[object] = ()  # Each prints like `float32[4, 3]`.
    nbytes: int = 0  # Read and written.
    note: str = ""  # Such as "backed off to the CPU".


@attrs.frozen(eq=False)
class Origin:
    """A device."""

    kind: str
    rank: int | None = None


@attrs.frozen(eq=False)
class Track:
    """A stream. The tasks of a queue, and the host's reads, are `concurrent`: they may overlap."""

    origin: Origin
    name: str
    concurrent: bool = False


@attrs.define(eq=False)
class Detail:
    """What only some tasks have to tell."""

    error: str = ""
    joined: int | None = None  # When the last peer reached this collective.
    meeting: str = ""  # The same on every rank's part in one collective or transfer.
    parts: Sequence[tuple[Label, int, int]] = ()  # The kernels inside a replay: start and end.


class Record(Protocol):
    """One task. Times are nanoseconds on its device's clock, and None until they have come."""

    @property
    def id(self) -> int:
        """Unique in the process, and rising in submit order."""

    @property
    def track(self) -> Track: ...
    @property
    def label(self) -> Label: ...
    @property
    def site(self) -> Site: ...
    @property
    def span(self) -> str | None: ...
    @property
    def state(self) -> State: ...
    @property
    def submitted(self) -> int | None: ...
    @property
    def started(self) -> int | None: ...
    @property
    def ended(self) -> int | None: ...
    @property
    def detail(self) -> Detail | None: ...
    @property
    def causes(self) -> Sequence[tuple[int, Reason]]:
        """The ids of the tasks on other streams that it is ordered after, finished or not."""


MemorySample: TypeAlias = tuple[Origin, int, int, int]
"""A device, a time, and its bytes in use and reserved."""

Await: TypeAlias = tuple[Origin, int, int]
"""A device, when the program began to await something of it, and when the program went on."""


@attrs.define(eq=False)
class Log:
    """Where the runtime appends, from any thread."""

    tasks: deque[Record] = attrs.field(factory=deque)
    memory: deque[MemorySample] = attrs.field(factory=deque)
    awaits: deque[Await] = attrs.field(factory=deque)


active: list[Log] = []
"""The logs now recording. Changed in place, since the runtime keeps a reference to the list."""

_subscribers: list[Callable[[bool], None]] = []
_changing = threading.RLock()


def start(log: Log) -> None:
    with _changing:
        active.append(log)
        if len(active) == 1:
            _announce()


def stop(log: Log) -> None:
    with _changing:
        active.remove(log)
        if not active:
            _announce()


def subscribe(subscriber: Callable[[bool], None]) -> None:
    """Tell it whether any log is recording: now, and whenever that changes."""
    with _changing:
        _subscribers.append(subscriber)
        subscriber(bool(active))


def unsubscribe(subscriber: Callable[[bool], None]) -> None:
    _subscribers.remove(subscriber)


def _announce() -> None:
    for subscriber in _subscribers.copy():
        subscriber(bool(active))
