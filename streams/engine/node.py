"""The engine's records. Anyone may read their fields, but only this package assigns them."""

import enum
import itertools
from collections import deque
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

from millstream.base.locks import Lock
from millstream.base.sites import Site
from millstream.streams.engine.work import Kind, Placement, Work
from millstream.tracing.records import Detail, Label, Track

if TYPE_CHECKING:
    from millstream.streams.engine.branches import Fork
    from millstream.streams.engine.engine import Engine
    from millstream.streams.engine.failure import Failure
    from millstream.streams.engine.gate import Gate
    from millstream.streams.engine.roles import Owner

next_id = itertools.count(1).__next__
"""Orders tasks, scopes and devices by when they began."""

running: ContextVar["Node | None"] = ContextVar("millstream task", default=None)
"""The task whose user code this is. Work sets it, in the task's own copy of the context."""

NOT_YET = -1
"""In place of a time."""


class State(enum.IntEnum):
    """Where a task is in its life. Those from `SUCCEEDED` on are final."""

    QUEUED = enum.auto()
    DROPPED = enum.auto()  # Cancelled before it started. It keeps its place until its turn.
    RUNNING = enum.auto()  # A thread has it in hand.
    SUSPENDED = enum.auto()  # It keeps its lane but no thread, until it is resolved.
    ISSUED = enum.auto()  # An asynchronous device has it, and has yet to complete it.
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()
    SKIPPED = enum.auto()
    CANCELLED = enum.auto()
    DISCARDED = enum.auto()  # It was dropped, and its turn has come.


QUEUED, DROPPED, RUNNING, SUSPENDED, ISSUED, SUCCEEDED, FAILED, SKIPPED, CANCELLED, DISCARDED = (
    tuple(State)
)

_ENDINGS = (SUCCEEDED, FAILED, SKIPPED, CANCELLED)

TRANSITIONS: dict[State, tuple[State, ...]] = {
    **dict.fromkeys(State, ()),
    QUEUED: (RUNNING, DROPPED),
    DROPPED: (DISCARDED, ISSUED),
    RUNNING: (*_ENDINGS, SUSPENDED, ISSUED),
    SUSPENDED: (RUNNING,),
    ISSUED: (*_ENDINGS, DISCARDED),
}

_FIRST_MARKER = Kind.RECORD
_LAST_ISSUABLE = Placement.DEVICE


class Node:
    """A task. Memory's history keeps it past its end, so by then it holds nothing heavy."""

    __slots__ = (
        *("__weakref__", "_label", "_relabelled", "_work", "callbacks", "cancel_requested"),
        *("context", "counted", "deps", "detail", "ended", "ending", "failure", "id", "is_marker"),
        *("issuable", "kind", "lane", "nbytes", "outcome", "owner", "placement", "site"),
        *("started", "state", "timed", "verdict", "waiters"),
    )

    def __init__(self, work: Work, lane: "Lane", site: Site, owner: "Owner") -> None:
        # These never change.
        self.id = next_id()
        self.lane = lane
        self.site = site
        self.owner = owner
        self.kind = work.kind
        self.placement = work.placement
        self.nbytes = work.nbytes
        self.is_marker = work.kind >= _FIRST_MARKER
        self.counted = not self.is_marker and lane.fork is None  # A program submitted it itself.
        self._label = work.label

        # These change under the engine's lock.
        self.state = QUEUED
        self._work: Work | None = work
        self.issuable = lane.flying is not None and work.placement <= _LAST_ISSUABLE
        self.cancel_requested = False
        self.deps: list[Node] | None = None  # What it comes after, if unfinished at its submit.
        self.waiters: list[Lane] | None = None  # The lanes that it blocks.
        self.verdict: tuple[object, Any] | None = None  # The result and error that resolved it.
        # A callback's value tells whether dropping the task is enough to call it.
        self.callbacks: dict[Callable[[], object], bool] | None = None

        # These belong to the thread that has the task in hand.
        self.context: Context | None = None  # The submitter's, unless it runs inside the submit.
        self.outcome: Outcome | None = None
        self.failure: Failure | None = None
        self.ending: State | None = None  # The final state that it is bound for.
        self.timed = False  # Whether an observer wants `started` and `detail`.
        self.started = self.ended = NOT_YET
        self.detail: Detail | None = None
        self._relabelled: Label | None = None

    @property
    def done(self) -> bool:
        return self.state >= SUCCEEDED

    @property
    def dropped(self) -> bool:
        """Whether it was cancelled before it started."""
        return self.state is DROPPED or self.ending is DISCARDED

    @property
    def spent(self) -> bool:
        """Whether no later task can need to know of it."""
        return self.state >= SUCCEEDED and not self.lane.engine.is_remembered(self)

    @property
    def work(self) -> Work | None:
        """None once it is done. From any thread."""
        return self.lane.lock.call(self._peek)

    @property
    def label(self) -> Label:
        return self._relabelled or self._label

    @property
    def track(self) -> Track:
        return self.lane.track

    def waits_for(self) -> list["Node"]:
        """The unfinished tasks that it comes after, other than by its lane's order."""
        return [dep for dep in self.deps.copy() if not dep.done] if self.deps else []

    def time(self) -> None:
        """From an observer, at submit: note when it starts, and what it has to tell."""
        self.timed = True

    def tell(self) -> Detail:
        """Where a timed task's work, or the engine, adds what a trace is to show."""
        if self.detail is None:
            self.detail = Detail()
        return self.detail

    def relabel(self, work: Work, label: Label) -> None:
        """From work that has learnt its shapes. Ignored if that is only a step of the task."""
        if work is self._work and self._relabelled is None:
            self._relabelled = label

    def _peek(self) -> Work | None:
        return self._work

    def __str__(self) -> str:
        return f"{self.label.name!r} on stream {self.lane.track.name!r}"


class Outcome:
    """What a task comes to. The task lets go of it at its end, so history doesn't keep it."""

    __slots__ = ("failure", "node", "result")

    node: Node  # From its submit on.

    def __init__(self) -> None:
        self.result: Any = None
        self.failure: Failure | None = None


class Backlog:
    """The unfinished tasks of a stream."""

    __slots__ = ("nbytes", "tasks", "watchers")

    def __init__(self) -> None:
        self.tasks = self.nbytes = 0  # Under the engine's lock.
        self.watchers: list[Callable[[], None]] = []  # Called, on any thread, when a task ends.


class Lane:
    """Tasks that run one at a time, in order: a stream's, or a single one of a queue's."""

    __slots__ = (
        *("__weakref__", "_annex", "backlog", "blocker", "dependents", "engine", "epoch", "flying"),
        *("fork", "gate", "lock", "priority", "queue", "runner", "since", "track"),
    )

    def __init__(
        self,
        engine: "Engine",
        lock: Lock,
        track: Track,
        priority: int,
        backlog: Backlog,
        asynchronous: bool,
    ) -> None:
        # These never change once it is in use.
        self.engine = engine
        self.lock = lock
        self.track = track
        self.priority = priority
        self.backlog = backlog
        self.gate: Gate | None = None  # Each of its tasks must pass it.
        self.fork: Fork | None = None  # The replay of which it is a branch.

        # These change under the engine's lock.
        self.queue: deque[Node] = deque()  # The first stays until it has ended or been issued.
        self.flying: deque[Node] | None = deque() if asynchronous else None  # Those issued.
        self.dependents: deque[Node] | None = None  # Those in the queue that have `deps`.
        self.runner = 0  # The thread that has the first task in hand.
        self.blocker: Node | Gate | None = None  # What the first task was last found to wait for.
        self.since = 0  # The id of the task that last made it busy.
        self.epoch = 0  # See `Ledger.busy`.

        self._annex: dict[object, Any] | None = None

    def annex(self) -> dict[object, Any]:
        """Where an observer or an executor keeps what it knows of the lane, by its own key."""
        if self._annex is None:
            self._annex = {}
        return self._annex

    def annexed(self, key: object) -> Any:
        return None if self._annex is None else self._annex.get(key)

    def first(self) -> Node | None:
        """The task whose turn it is. From any thread, as are the methods below."""
        try:
            node: Node = self.queue[0]
        except IndexError:
            return None
        return node

    def last(self) -> Node | None:
        """The latest unfinished task."""
        return self.lock.call(self._last)

    def unfinished(self, most: int | None = None) -> list[Node]:
        """Its tasks in order, or so many of the earliest."""
        return self.lock.call(self._unfinished, most)

    def dependent_tasks(self, most: int) -> list[Node]:
        """The earliest of the queued tasks that also wait for something on another lane."""
        return self.lock.call(self._dependent_tasks, most)

    def blocked_by(self) -> "Node | Gate | None":
        return self.lock.call(self._blocked_by)

    def _last(self) -> Node | None:
        nodes = self.queue or self.flying
        return nodes[-1] if nodes else None

    def _unfinished(self, most: int | None) -> list[Node]:
        return list(itertools.islice(itertools.chain(self.flying or (), self.queue), most))

    def _dependent_tasks(self, most: int) -> list[Node]:
        return list(itertools.islice(self.dependents or (), most))

    def _blocked_by(self) -> "Node | Gate | None":
        return self.blocker
