"""A task whose steps run on several lanes, as a graph's replay may, and which is still one task.

That task, the fork, declares all the reads and writes. Its steps are submitted just before it, on
lanes of their own, and wait behind a hold that it lifts when its turn comes. The last ends it.
"""

from collections.abc import Iterable, Sequence

from millstream.base.sites import Site
from millstream.streams.engine.core import Lane, Node, Outcome, Owner
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import (
    PENDING,
    RUNNING,
    SUSPENDED,
    Kind,
    Placement,
    Work,
    marker_label,
)
from millstream.tracing.record.records import Label, Track


class _Steps(Owner):
    """Keeps the steps' failures, for the fork to raise as its own."""

    def __init__(self, number: int) -> None:
        self.id = number
        self.first: Failure | None = None

    def report(self, failure: Failure, node: Node) -> None:
        if self.first is None or (self.first.excused and not failure.excused):
            self.first = failure


class Fork(Work):
    """Make it, `add` its steps, `join` them, and submit it. Should that fail, `call_off`."""

    def __init__(self, label: Label, engine: Engine, site: Site) -> None:
        super().__init__(label, Kind.FORK, Placement.LOOP)
        self.hold = engine.hold(site)
        self.owner = _Steps(self.hold.id)
        self.last: Node | None = None  # The marker that comes after all its steps.
        self._engine = engine
        self._site = site
        self._tails: dict[Lane, Outcome] = {}
        self._needs: dict[Node, Sequence[Outcome]] = {}  # Each step's predecessors.
        self._called_off = Outcome()
        self._communicates = False
        self._running: Node | None = None

    def branch(self, track: Track, priority: int) -> Lane:
        return Lane(self._engine, track, priority, fork=self)

    def add(
        self, work: Work, lane: Lane, site: Site, after: Sequence[Outcome], outcome: Outcome
    ) -> Node:
        """Submit a step. It is skipped if one that it comes after, on its lane too, has failed."""
        if lane in self._tails:
            after = [*after, self._tails[lane]]
        waits = [each.node for each in after if each.node.lane is not lane]
        node = self._engine.submit(work, lane, site, waits if after else [self.hold], outcome)
        self._needs[node] = after
        self._tails[lane] = outcome
        self._communicates = self._communicates or work.needs_peers()
        return node

    def join(self) -> None:
        first, *others = (outcome.node for outcome in self._tails.values())
        self.last = self._engine.submit(_Join(self), first.lane, self._site, others)

    def bind(self, node: Node) -> None:
        """It has been submitted, which may have closed a cycle of waits."""
        self._engine.tie(self.hold, node)

    def needs(self, step: Node) -> Sequence[Outcome]:
        return (self._called_off, *self._needs.get(step, ()))

    def call_off(self, failure: Failure) -> None:
        """It will never run: have its steps skipped."""
        if self._called_off.failure is None:
            self._called_off.fail(failure)
        self._engine.resolve(self.hold)

    def end(self) -> None:
        """All its steps have ended."""
        node, failure = self._running, self.owner.first
        self._needs, self._tails, self._running, self.owner.first = {}, {}, None, None
        self._called_off = Outcome()
        self.owner.nodes = []
        if node is not None:
            if failure is not None and failure.excused:
                failure = Failure.cancellation(node)
            self._engine.resolve(node, None, failure)

    def run(self, node: Node) -> object:
        if not self.hold.done:
            self._running = node
            self._engine.resolve(self.hold)
        return PENDING

    def forgo(self, node: Node, failure: Failure) -> None:
        self.call_off(failure)

    def interrupt(self, node: Node, abandon: bool) -> bool:
        for step in reversed(list(self._needs)):
            self._engine.cancel(step, abandon)
        return False

    def needs_peers(self) -> bool:
        return self._communicates

    def awaits(self) -> Iterable[Node]:
        return (self.last,) if self.last and self._running and self.hold.done else ()

    def status(self) -> str | None:
        for step in list(self._needs):
            work = step.work if step.state in (RUNNING, SUSPENDED) else None
            if work is not None and (status := work.status()):
                return f"is at {step.label.name!r}, which {status}"
        return None


class _Join(Work):
    """It needs its predecessors completed, not just issued."""

    def __init__(self, fork: Fork) -> None:
        super().__init__(marker_label(Kind.WAIT), Kind.WAIT, Placement.LOOP)
        self._fork = fork

    def run(self, node: Node) -> None:
        self._fork.end()
