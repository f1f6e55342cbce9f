"""The core's records: of a task, of a sequence of tasks, and of a limit on tasks at once."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs

from millstream.base.sites import Site
from millstream.streams.work import POOL, Work
from millstream.tracing.records import Detail, Reason, State, Track

if TYPE_CHECKING:
    from millstream.streams.core import Core
    from millstream.streams.precedence import Wait
    from millstream.streams.races import Access
    from millstream.streams.scope import Scope

next_id = itertools.count(1).__next__
"""Orders tasks, scopes and devices by when they began."""

_EVENT: Reason = "event"
_DATA: Reason = "data"


class Node:
    """A task. Memory's history keeps it past its end, so by then it holds nothing heavy."""

    __slots__ = (
        *("blocked", "callbacks", "cancel_requested", "causes", "deps", "detail", "done"),
        *("dropped", "ended", "hides", "id", "issued", "label", "lane", "scope", "site", "span"),
        *("started", "state", "submitted", "work", "awaited", "__weakref__"),
    )

    span: str | None  # These two are set only when the task is traced.
    causes: Sequence[tuple[int, Reason]]
    hides: Sequence["Access"]  # Its work's. Set only when it is dropped.

    def __init__(self, work: Work, lane: "Lane", site: Site, scope: "Scope") -> None:
        self.id = next_id()
        self.work: Work | None = work  # None once it is done.
        self.label = work.label
        self.lane = lane
        self.site = site
        self.scope = scope
        self.deps: Sequence[Node] = ()  # On other lanes, and unfinished when it was submitted.
        self.state: State = "queued"
        self.issued = False  # An asynchronous device has it, but may not have completed it.
        self.done = False  # Set last, when all else about its end can be read.
        self.cancel_requested = False
        self.dropped = False  # Cancelled before it started. It still keeps its place.
        self.blocked: list[Lane] | None = None  # The lanes waiting for it. Under the core's lock.
        # The loop's own. A callback's value tells whether dropping the task is enough to fire it.
        self.callbacks: dict[Callable[[], object], bool] | None = None
        self.awaited = 0  # How many on the loop are waiting for its outcome.
        self.submitted: int | None = None  # None unless it is traced.
        self.started: int | None = None
        self.ended: int | None = None
        self.detail: Detail | None = None

    @property
    def track(self) -> Track:
        return self.lane.track

    @property
    def is_marker(self) -> bool:
        return self.label.category == "marker"

    @property
    def spent(self) -> bool:
        races = self.lane.core.races
        return self.done and (races is None or races.is_harmless(self))

    def __str__(self) -> str:
        return f"{self.label.name!r} on stream {self.lane.track.name!r}"


def causes_of(
    node: Node, conflicting: Sequence[Node], awaited: Sequence[Node]
) -> Sequence[tuple[int, Reason]]:
    """Why a task comes after each of these, for its trace."""
    causes: dict[int, Reason] = {}
    for deps, reason in ((awaited, _EVENT), (conflicting, _DATA)):
        for dep in deps:
            causes[dep.id] = "pool" if dep.label is POOL or node.label is POOL else reason
    return tuple(causes.items())


@attrs.define(eq=False)
class Backlog:
    """The unfinished tasks of a stream. The loop adds and workers subtract, each atomically."""

    tasks: int = 0
    nbytes: int = 0
    watcher: Callable[[], None] | None = None  # Called, on any thread, after a subtraction.


class Lane:
    """Tasks that run one at a time, in order: a stream's, or the single one of a queue's slot."""

    __slots__ = (
        *("__weakref__", "backlog", "blocker", "core", "flying", "gate", "idle", "native"),
        *("observed", "priority", "queue", "short_cuts", "track", "unobserved", "waits"),
    )

    # Set along with `waits`: the one that reaches furthest into each other lane, directly or not.
    short_cuts: dict["Lane", "Wait"]

    def __init__(
        self,
        core: "Core",
        track: Track,
        priority: int = 0,
        backlog: Backlog | None = None,
        gate: "Gate | None" = None,
    ) -> None:
        self.core = core
        self.track = track
        self.priority = priority
        self.backlog = backlog or Backlog()
        self.gate = gate  # Each of its tasks must pass it.
        # The loop appends. Whoever holds the lane pops, once the first task has ended or issued.
        self.queue: deque[Node] = deque()
        self.flying: deque[Node] | None = deque() if core.asynchronous else None  # Issued.
        # Unless it is idle, just one party holds the lane: the executor, its first task if that is
        # PENDING, or its blocker. Changed under the core's lock.
        self.idle = True
        self.blocker: Node | Gate | None = None
        self.native: object = None  # The executor's, for a stream of its own.
        # For explicit ordering, and the loop's own.
        self.waits: list[Wait] | None = None  # Those not yet observed, in order. Never empty.
        self.observed = 0  # The id of the last task that the host has seen to be over.
        self.unobserved: deque[Node] | None = None

    def unfinished(self) -> list[Node]:
        """A snapshot, in order."""
        # A task joins `flying` before it leaves `queue`, so reading them in this order loses none.
        queued = list(self.queue)
        nodes = dict.fromkeys([*self.flying, *queued]) if self.flying else queued
        return [node for node in nodes if not node.done]

    def last(self) -> Node | None:
        """The latest task, unless it is known to have ended."""
        for nodes in (self.queue, self.flying):
            try:
                if nodes:
                    return nodes[-1]
            except IndexError:  # A worker has just taken it.
                pass
        return None


@attrs.define(eq=False)
class Gate:
    """Lets `capacity` tasks run at once. Those that wait hold no worker. Under the core's lock."""

    capacity: int
    holders: set[Node] = attrs.field(factory=set)
    waiting: deque[Node] = attrs.field(factory=deque)

    def enter(self, node: Node) -> bool:
        if node in self.holders or len(self.holders) < self.capacity:
            self.holders.add(node)
            return True
        self.waiting.append(node)
        return False

    def leave(self, node: Node) -> Node | None:
        """Returns the task that gets its place."""
        if node not in self.holders:
            return None
        self.holders.remove(node)
        if not self.waiting:
            return None
        successor = self.waiting.popleft()
        self.holders.add(successor)
        return successor
