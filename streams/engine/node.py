"""The engine's records. Anyone may read their fields, but only this package assigns them."""

import enum
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

from millstream.base import native
from millstream.base.locks import Lock
from millstream.base.sites import Site
from millstream.streams.engine.work import Kind, Placement, Work
from millstream.tracing.records import Detail, Label, Track

if TYPE_CHECKING:
    from millstream.streams.engine.branches import Fork
    from millstream.streams.engine.engine import Engine
    from millstream.streams.engine.failure import Failure
    from millstream.streams.engine.gate import Gate
    from millstream.streams.engine.roles import Executor, Owner

_ids = itertools.count(1)
next_id = _ids.__next__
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

_KERNEL, _FIRST_MARKER = Kind.KERNEL, Kind.RECORD
_LAST_ISSUABLE = Placement.DEVICE


class Node:
    """A task. Memory's history keeps it past its end, so by then it holds nothing heavy."""

    __slots__ = (
        *("__weakref__", "_label", "_relabelled", "_work", "callbacks", "cancel_requested"),
        *("context", "counted", "deps", "detail", "ended", "ending", "failure", "id", "is_marker"),
        *("issuable", "kind", "lane", "nbytes", "outcome", "owner", "placement", "site"),
        *("started", "state", "timed", "verdict", "waiters", "gates", "doubtful", "executor"),
    )

    # These never change.
    id: int
    lane: "Lane"
    site: Site
    owner: "Owner"
    executor: "Executor"  # Its work's, or else its lane's.
    kind: Kind
    placement: Placement
    nbytes: int
    gates: Sequence["Gate"]  # Its lane's, and its work's.
    is_marker: bool
    counted: bool  # Whether a program submitted it: neither a marker nor a step of a replay.
    _label: Label

    # These change under the engine's lock.
    state: State
    _work: Work | None
    issuable: bool
    doubtful: bool  # Whether it might not run even if no task of the device has failed.
    cancel_requested: bool
    deps: "list[Node] | None"  # What it comes after, if that was unfinished at its submit.
    waiters: "list[Lane] | None"  # The lanes that it blocks.
    verdict: tuple[object, Any] | None  # The result and the error that it was resolved with.
    # The loop's thread only. A value tells whether dropping the task is enough to call its key.
    callbacks: dict[Callable[[], object], bool] | None

    # These belong to the thread that has the task in hand.
    context: Context | None  # The submitter's, unless it runs inside the submit.
    outcome: "Outcome | None"
    failure: "Failure | None"
    ending: State | None  # The final state that it is bound for.
    timed: bool  # Whether an observer wants `started` and `detail`.
    started: int
    ended: int
    detail: Detail | None
    _relabelled: Label | None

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

    @property
    def on_thread(self) -> bool:
        """Whether a thread is at work on it, so that cancelling it can only ask."""
        if self.state is SUSPENDED:
            return (work := self.work) is not None and work.blocks()
        return self.state in (RUNNING, ISSUED) and not self.dropped

    def is_over(self, or_dropped: bool) -> bool:
        """Whether there is no more to wait for."""
        if self.state >= SUCCEEDED:
            return True
        return self.doubtful and ((or_dropped and self.dropped) or self.lane.engine.forsaken)

    def waits_for(self) -> list["Node"]:
        """The unfinished tasks that it comes after, other than by its lane's order."""
        return [dep for dep in self.deps.copy() if not dep.done] if self.deps else []

    def watch(self, callback: Callable[[], object], or_dropped: bool = False) -> None:
        """Call `callback` on the loop, soon after its end. Only Ctrl-C can make it come twice."""
        if self.lane.lock.apply(_watch, (self, callback, or_dropped)):
            self.lane.engine.bridge.post(fire, self)

    def unwatch(self, callback: Callable[[], object]) -> None:
        if self.callbacks:
            self.callbacks.pop(callback, None)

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
        *("executor", "fork", "gate", "lock", "priority", "queue", "runner", "since", "track"),
    )

    # These never change once it is in use.
    engine: "Engine"
    executor: "Executor"  # The engine's, or one with threads that are set apart.
    lock: Lock
    track: Track
    priority: int
    backlog: Backlog
    gate: "Gate | None"  # Each of its tasks must pass it.
    fork: "Fork | None"  # The replay of which it is a branch.

    # These change under the engine's lock.
    queue: deque[Node]  # The first stays until it has ended or been issued.
    flying: deque[Node] | None  # On an asynchronous device, those issued.
    dependents: deque[Node] | None  # Those in the queue that have `deps`.
    runner: int  # The thread that has the first task in hand, or 0.
    blocker: "Node | Gate | None"  # What the first task was last found to wait for.
    since: int  # The id of the task that last made it busy.
    epoch: int  # See `Ledger.busy`.

    _annex: dict[object, Any] | None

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

    def next_executor(self) -> "Executor":
        node = self.first()
        return self.executor if node is None else node.executor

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


# These two are functions since, compiled, a constructor's arguments have no types.


def new_node(work: Work, lane: Lane, site: Site, owner: "Owner") -> Node:
    node = Node.__new__(Node)
    node.id = next(_ids)
    node.lane = lane
    node.site = site
    node.owner = owner
    node.executor = lane.executor if work.executor is None else work.executor
    node.kind = work.kind
    node.placement = work.placement
    node.nbytes = work.nbytes
    node.gates = work.gates if lane.gate is None else (lane.gate, *work.gates)
    node.is_marker = work.kind is not _KERNEL and work.kind >= _FIRST_MARKER
    node.counted = lane.fork is None and not node.is_marker
    node._label = work.label
    node.state = QUEUED
    node._work = work
    node.issuable = lane.flying is not None and work.placement <= _LAST_ISSUABLE
    node.doubtful = lane.fork is not None or len(work.inputs) > 0
    node.started = node.ended = NOT_YET
    if not native.IS_COMPILED:
        node.cancel_requested = node.timed = False
        node.deps = node.waiters = node.verdict = node.callbacks = node.context = None
        node.outcome = node.failure = node.ending = node.detail = node._relabelled = None
    return node


def new_lane(
    engine: "Engine",
    lock: Lock,
    track: Track,
    priority: int,
    backlog: Backlog,
    gate: "Gate | None",
    executor: "Executor",
    asynchronous: bool,
) -> Lane:
    lane = Lane.__new__(Lane)
    lane.engine = engine
    lane.executor = executor
    lane.lock = lock
    lane.track = track
    lane.priority = priority
    lane.backlog = backlog
    lane.gate = gate
    lane.queue = deque()
    lane.flying = deque() if asynchronous else None
    lane.runner = lane.since = lane.epoch = 0
    lane.fork = lane.dependents = lane.blocker = lane._annex = None
    return lane


def _watch(node: Node, callback: Callable[[], object], or_dropped: bool) -> bool:
    if node.callbacks is None:
        node.callbacks = {}
    node.callbacks[callback] = or_dropped
    return node.is_over(or_dropped)


def fire(node: Node) -> None:
    """Call the task's callbacks that are due. On the loop's thread."""
    callbacks = node.callbacks
    if not callbacks:
        return
    for callback in list(callbacks):
        or_dropped = callbacks.get(callback)
        if or_dropped is not None and node.is_over(or_dropped):
            callback()
            callbacks.pop(callback, None)  # Only now, lest Ctrl-C make it go uncalled.
