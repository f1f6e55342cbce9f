"""The observer that hands a device's tasks to the traces that are recording."""

from collections.abc import Sequence
from contextvars import ContextVar

from millstream.base import native
from millstream.base.sites import Site
from millstream.streams.engine import node as states
from millstream.streams.engine.branches import Fork
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.node import NOT_YET, Node, running
from millstream.streams.engine.roles import Observer
from millstream.streams.engine.work import Kind, Work
from millstream.tracing import records
from millstream.tracing.host import Span
from millstream.tracing.records import Detail, Label, Reason, Track

current_span: ContextVar[Span | None] = ContextVar("millstream span", default=None)

_WORDS: dict[states.State, records.State] = {
    **dict.fromkeys([states.QUEUED, states.DROPPED], "queued"),
    **dict.fromkeys([states.RUNNING, states.SUSPENDED, states.ISSUED], "running"),
    **dict.fromkeys([states.CANCELLED, states.DISCARDED], "cancelled"),
    states.SUCCEEDED: "ok",
    states.FAILED: "failed",
    states.SKIPPED: "skipped",
}
_logs = records.active
_POOL, _HOLD, _FORK = Kind.POOL, Kind.HOLD, Kind.FORK


def state_word(node: Node) -> records.State:
    return _WORDS[node.state]


def await_begins(engine: Engine) -> int:
    """The time to pass to `await_ends`, even if the program turns out not to have to wait."""
    return engine.now() if _logs and running.get() is None else NOT_YET


def await_ends(engine: Engine, began: int) -> None:
    if began != NOT_YET:
        for log in _logs:
            log.awaits.append((engine.origin, began, engine.now()))


class TaskRecord:
    """A `records.Record`: what was so at the submit, and the task itself for all that follows."""

    __slots__ = ("_node", "causes", "span", "submitted")

    def __init__(self, node: Node, submitted: int) -> None:
        self._node = node
        self.submitted = submitted
        self.span = native.value_of(current_span)
        self.causes: Sequence[tuple[int, Reason]] = ()

    @property
    def id(self) -> int:
        return self._node.id

    @property
    def track(self) -> Track:
        return self._node.lane.track

    @property
    def label(self) -> Label:
        return self._node.label

    @property
    def site(self) -> Site:
        return self._node.site

    @property
    def state(self) -> records.State:
        return state_word(self._node)

    @property
    def started(self) -> int | None:
        if self._node.started == NOT_YET:
            return None
        return self._node.started

    @property
    def ended(self) -> int | None:
        return self._node.ended if self._node.done and self._node.ended != NOT_YET else None

    @property
    def detail(self) -> Detail | None:
        return self._node.detail


class Tracer(Observer):
    """It is attached to its engine only while some trace is recording."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._first_steps: list[TaskRecord] = []  # Of the replay that is being submitted.
        records.subscribe(self._follow)

    def close(self) -> None:
        records.unsubscribe(self._follow)

    def submitted(
        self, node: Node, work: Work, earlier: Sequence[Node], after: Sequence[Node]
    ) -> None:
        node.time()
        record = TaskRecord(node, self._engine.now())
        if earlier or after:
            record.causes = _causes(node, earlier, after)
            if node.lane.fork is not None and after[0].kind is _HOLD:
                self._first_steps.append(record)
        if node.kind is _FORK:
            self._splice(record, node, work)
        for log in _logs:
            log.tasks.append(record)

    def _follow(self, recording: bool) -> None:
        self._engine.detach(self)
        if recording:
            self._engine.attach(self)

    def _splice(self, record: TaskRecord, node: Node, fork: Work) -> None:
        """Put a replay's steps between what it waits for and its end."""
        assert isinstance(fork, Fork) and fork.last is not None
        causes, previous = list(record.causes), node.lane.last()
        if previous is not None:
            causes.append((previous.id, "event"))
        for step in self._first_steps:
            if step._node.lane.fork is fork:
                step.causes = causes
        self._first_steps = []
        record.causes = [(fork.last.id, "data")]


def _causes(
    node: Node, earlier: Sequence[Node], after: Sequence[Node]
) -> Sequence[tuple[int, Reason]]:
    """Why a task comes after each of these."""
    causes: dict[int, Reason] = {}
    for dep in after:
        causes[dep.id] = "pool" if dep.kind is _POOL or node.kind is _POOL else "event"
    for dep in earlier:
        causes[dep.id] = "pool" if dep.kind is _POOL else "data"
    return tuple(causes.items())
