"""A replay whose steps run on several lanes, and which is still one task.

That task declares all the reads and writes. The inner tasks declare none: they are submitted along
with it, and wait behind a hold that it lifts when its turn comes. The last of them ends it.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from millstream.base.sites import Site
from millstream.streams.failure import Failure
from millstream.streams.node import Node
from millstream.streams.scope import Scope
from millstream.streams.stream import Stream
from millstream.streams.work import HOLD, PENDING, WAIT, Marker, Work
from millstream.tracing.records import Label, Track

_tracks: weakref.WeakKeyDictionary[Track, dict[str, Track]] = weakref.WeakKeyDictionary()


def _track(outer: Track, role: str) -> Track:
    """Every replay on a stream draws its inner lanes on the same tracks."""
    known = _tracks.setdefault(outer, {})
    if role not in known:
        known[role] = Track(outer.origin, f"{outer.name}/{role}", outer.concurrent)
    return known[role]


class _Inside(Scope):
    """Owns the inner tasks, and keeps their failures for the replay to raise as its own."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.id = number
        self.first: Failure | None = None

    def report(self, failure: Failure, node: Node) -> None:
        if self.first is None or (self.first.excused and not failure.excused):
            self.first = failure


class Inner(NamedTuple):
    node: Node
    work: Work


class InnerStream(Stream):
    """One lane of one replay. Its next task waits for `after`, and is skipped if any failed."""

    last: Inner

    def __init__(self, fork: "Fork", outer: Stream, title: str) -> None:
        super().__init__(outer._device, _track(outer._lane.track, title), outer.priority)
        self._reuse_lane = outer._reuse_lane
        self._hold, self._scope, self._nodes = fork.hold, fork.scope, fork.nodes
        self.after: Sequence[Inner] = ()

    def _enqueue(self, work: Work, site: Site, after: Sequence[Node] = ()) -> Node:
        work.is_task = work.cheap = False
        work.reads = work.writes = ()
        work.inputs = [each.work for each in self.after]
        waits = [each.node for each in self.after if each.node.lane is not self._lane]
        node = self._core.submit(work, self._lane, site, waits if self.after else [self._hold])
        node.scope = self._scope
        self._nodes.append(node)
        self.last = Inner(node, work)
        return node


class Fork(Work):
    light = True

    def __init__(self, label: Label, stream: Stream, site: Site) -> None:
        self.label = label
        self._stream = stream
        self._core = core = stream._core
        self._site = site
        self.hold = Node(Marker(HOLD), core.lone_lane(), site, core.root)
        self.scope = _Inside(self.hold.id)
        self.nodes: list[Node] = []
        self._lanes: dict[str, InnerStream] = {}
        self._running: Node | None = None

    def lane(self, title: str, after: Sequence[Inner]) -> InnerStream:
        """The stream for one more inner task."""
        if title in self._lanes:
            after = [*after, self._lanes[title].last]
        else:
            self._lanes[title] = InnerStream(self, self._stream, title)
        self._lanes[title].after = after
        return self._lanes[title]

    def submit(self, stream: Stream, after: Sequence[Node]) -> Node:
        core, lanes, self._lanes = self._core, list(self._lanes.values()), {}
        tails = [lane.last.node for lane in lanes]
        self._join = core.submit(_Join(self), lanes[0]._lane, self._site, tails[1:])
        inner, previous = self.nodes, stream._lane.last()
        node = stream._enqueue(self, self._site, after)
        if node.submitted is not None:
            self._splice(node, inner, previous)
        self.hold.deps = (node,)  # So that a search for deadlocks sees whose it is.
        if core.on_block is not None and not self.hold.done:
            core.on_block(lanes[0]._lane)
        return node

    def run(self, node: Node) -> object:
        self._running = node
        self._core.end_hold(self.hold)
        return PENDING

    def end(self) -> None:
        """All the inner tasks have ended."""
        node, failure = self._running, self.scope.first
        if node is None:
            return
        if failure is not None and failure.excused:
            failure = Failure.cancellation(node)
        self.failure = failure
        self._core.resolve(node, error=None if failure is None else failure.error)

    def call_off(self, failure: Failure) -> None:
        """The replay will never run: have the inner tasks skipped."""
        self.failure = self.failure or failure
        for node in self.nodes:
            if (work := node.work) is not None:
                work.inputs = (self,)
        self._core.end_hold(self.hold)

    def forgo(self, node: Node, failure: Failure) -> None:
        self.call_off(failure)

    def interrupt(self, node: Node, *, abandon: bool) -> bool:
        for inner in reversed(self.nodes):
            self._core.cancel(inner, abandon=abandon)
        return False

    def awaits(self) -> Iterable[Node]:
        return (self._join,) if self._running and self.hold.done else ()

    def status(self) -> str | None:
        for node in self.nodes:
            if node.state == "running" and node.work and (status := node.work.status()):
                return f"is at {node.label.name!r}, which {status}"
        return None

    def release(self) -> None:
        self.reads = self.writes = self.inputs = ()
        self.nodes, self._running = [], None
        del self._stream

    def _splice(self, node: Node, inner: Sequence[Node], previous: Node | None) -> None:
        """In a trace, put the inner tasks between what the replay waits for and its end."""
        causes = [*node.causes, *([(previous.id, "event")] if previous else ())]
        for each in inner:
            if any(cause == self.hold.id for cause, _ in each.causes):
                each.causes = causes
        node.causes = [(self._join.id, "data")]


class _Join(Marker):
    native = False  # It needs its predecessors completed, not just issued.

    def __init__(self, fork: Fork) -> None:
        super().__init__(WAIT)
        self._fork = fork

    def run(self, node: Node) -> None:
        self._fork.end()
