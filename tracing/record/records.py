"""What the runtime hands to a recorder.

Recording must cost next to nothing, so the runtime appends a view of each of its own tasks at
submit. These go on changing as the tasks run, and are read only when a trace is asked for.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

import attrs

from millstream.base.sites import Site
from millstream.tracing.record.spans import Batch, Item, Span

if TYPE_CHECKING:
    from millstream.tracing.record.stacks import Stack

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


@attrs.define(eq=False, kw_only=True)
class Detail:
    """What only some tasks have to tell."""

    error: str = ""
    on_loop: bool = False  # It is an async function, which gets on only when the event loop does.
    returned: int | None = None  # When its process replied, which a busy loop hears only later.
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
    def within(self) -> Span | Batch | None: ...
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

Await: TypeAlias = tuple[Origin, int, int, Span | Batch | None]
"""A device, when the program began to await something of it, when it went on, and in which span."""


BLOCKED = 5 * 10**7
"""A loop that takes no turn for this many nanoseconds is stalled."""

PULSE = 10**7
"""How often a loop that can't report every turn reports one, and a stalled loop is looked at."""


class Look(NamedTuple):
    """What the thread that watches a loop saw at one moment of a stall."""

    time: int
    late: int  # How long it was kept from looking, as a rule by whoever had the GIL.
    stack: "Stack"
    span: Span | None
    rival: "Stack"  # If it was kept for long, that of the one other thread that was busy.


class Stall(NamedTuple):
    """A stretch in which the event loop on a thread took no turn."""

    thread: int
    since: int
    until: int
    looks: Sequence[Look]
    note: str = ""  # One of the two below, if that held the loop rather than the code it was in.


NO_GIL = "waiting for the GIL"
COLLECTING = "with a full garbage collection"


class Crash(NamedTuple):
    """The exception that ended a rank's worker, or the whole script."""

    what: Literal["worker", "script"]
    rank: int | None
    time: int
    error: str
    stack: "Stack"


class Watch(Protocol):
    def stall(self, now: int) -> Stall | None: ...
    def stop(self) -> None: ...


@attrs.define(eq=False)
class Log:
    """Where the runtime appends, from any thread."""

    tasks: deque[Record]
    stragglers: deque[Record]  # Those that were still running when `tasks` dropped them.
    memory: deque[MemorySample]
    awaits: deque[Await]
    spans: deque[Span]  # As they close.
    items: deque[Item]
    stalls: deque[Stall]
    crashes: deque[Crash]
    open_spans: dict[Span, None] = attrs.field(factory=dict)
    opened: int = attrs.field(factory=lambda: time.perf_counter_ns())
    closed: int | None = None


active: list[Log] = []
"""The logs now recording. Changed in place, since the runtime keeps a reference to the list."""

watches: dict[object, Watch] = {}
"""By the loop that each watches. There are none while no log is recording."""

_subscribers: list[Callable[[bool], None]] = []
_changing = threading.RLock()


def start(log: Log) -> None:
    with _changing:
        active.append(log)
        if len(active) == 1:
            _announce()


def stop(log: Log) -> None:
    with _changing:
        log.stalls.extend(present_stalls())
        active.remove(log)
        log.closed = time.perf_counter_ns()
        if not active:
            _announce()
            for watch in list(watches.values()):
                watch.stop()


def present_stalls() -> list[Stall]:
    """Those that are going on, and so are in no log yet."""
    now = time.perf_counter_ns()
    return [stall for watch in list(watches.values()) if (stall := watch.stall(now))]


def add_watch(loop: object, watch: Watch) -> bool:
    """False if the loop has one, or needs none any more."""
    with _changing:
        return bool(active) and watches.setdefault(loop, watch) is watch


def remove_watch(loop: object, watch: Watch) -> bool:
    with _changing:
        return watches.get(loop) is watch and watches.pop(loop) is watch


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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=watches.clear)  # It has neither the loops nor the threads.
