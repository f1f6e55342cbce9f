"""The trace model, which every reader fills and every writer and analysis reads.

Tasks are kept as columns, since a trace may hold millions. Times are integer nanoseconds.
"""

import enum
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import attrs
import numpy as np

from millstream.tracing.model.columns import (
    NO_INDEX,
    NO_TIME,
    Column,
    Mask,
    Numbering,
    Table,
    holding,
    lookup,
)


class Named(enum.IntEnum):
    """A small number in columns, and a word everywhere else."""

    @property
    def word(self) -> str:
        return self.name.lower()


class Category(Named):
    KERNEL = 0
    FUNCTION = 1
    COPY = 2
    COLLECTIVE = 3
    # The rest are drawn, but are not work.
    PART = 4  # A kernel inside a replayed graph, which is itself the task.
    WAIT = 5  # Another profiler's record of a stream that waits.
    ANNOTATION = 6
    HOST = 7
    SPAN = 8  # One entry into a span of our own.
    ITEM = 9  # An item of a batch, which makes that batch the work of the item's step.
    STALL = 10  # The event loop took no turn. It shares its device with that loop's spans.
    CRASH = 11  # The exception that ended a rank's worker, or the script.


class SliceState(Named):
    OK = 0
    FAILED = 1
    RUNNING = 2
    # A task that never started is drawn as a point.
    QUEUED = 3
    SKIPPED = 4
    CANCELLED = 5


class Reason(Named):
    """Why a stream is idle. Where several hold at once, as in a queue, the first counts."""

    PEERS = 0
    DATA = 1
    EVENT = 2
    POOL = 3
    WORKER = 4
    UNKNOWN = 5
    HOST = 6
    # The rest are only of steps.
    BACKLOG = 7  # Its stream is still busy with work from outside it.
    BATCH = 8  # Its item waits for a batch to fill.
    LOOP_BLOCKED = 9


class SliceLabel(NamedTuple):
    """What a task is, and where it came from. Tasks that agree on it share one."""

    name: str
    category: Category
    shapes: str = ""
    nbytes: int = 0
    note: str = ""
    source: str = ""
    error: str = ""
    op: str = ""  # The framework's operator that launched another profiler's task.
    stack: str = ""  # Of a stall or a crash: a line for each frame, from the outermost.
    on_loop: bool = False  # It is an async function, which gets on only when the event loop does.


Nesting: TypeAlias = tuple[tuple[str, int], ...]
"""Spans from the outermost: each one's name, and how many of that name came before it in its outer.

A span that is a step always has 0, since its entries are told apart as steps.
"""


class SpanPath(NamedTuple):
    """The spans, or another profiler's ranges, that a task was submitted in."""

    text: str  # As in `outer/inner`.
    exact: Nesting = ()  # Only where the text would mislead, as when a name has a slash in it.

    @classmethod
    def of(cls, nesting: Nesting) -> "SpanPath":
        text = "/".join(name for name, _ in nesting)
        misleads = any(repeat or "/" in name for name, repeat in nesting)
        return cls(text, nesting if misleads else ())

    def nesting(self) -> Nesting:
        return self.exact or tuple((name, 0) for name in self.text.split("/") if self.text)


NO_SPAN = SpanPath("")


class StepRange(NamedTuple):
    """A range on the host. Its work is whatever it launched, whenever that ran."""

    name: str
    rank: int
    opened: int = NO_TIME
    closed: int = NO_TIME

    def shifted(self, offset: int) -> "StepRange":
        opened, closed = (time if time == NO_TIME else time + offset for time in self[2:])
        return StepRange(self.name, self.rank, opened, closed)


class Prediction(NamedTuple):
    """How a timeline was derived from a recorded one."""

    factors: Mapping[str, float]
    recorded: int  # The recorded timeline's duration.


@attrs.frozen
class TraceLane:
    """A stream, a queue whose tasks may overlap, or another track, such as a host thread's."""

    rank: int
    device: str
    name: str
    kind: Literal["stream", "queue", "other"]
    foreign: bool = False  # Recorded by another profiler, which says less about waits.


_TIMES = holding(np.int64, NO_TIME)
_INDICES = holding(np.int32, NO_INDEX)


@attrs.frozen(eq=False)
class Tasks(Table):
    """Every slice. A task's life runs through the times below, in order."""

    lane: Column = attrs.field(metadata=holding(np.int32))
    label: Column = attrs.field(metadata=holding(np.int32))
    state: Column = attrs.field(metadata=holding(np.int8, SliceState.OK))
    # What it waited for between `head` and `ready`.
    reason: Column = attrs.field(metadata=holding(np.int8, Reason.UNKNOWN))
    # Shared by all ranks' parts in one collective.
    meeting: Column = attrs.field(metadata=_INDICES)
    step: Column = attrs.field(metadata=_INDICES)
    span: Column = attrs.field(metadata=_INDICES)
    # The row of the call that launched it, in another profiler's trace. In ours, it is that of the
    # batch whose function submitted it.
    launcher: Column = attrs.field(metadata=_INDICES)
    batch: Column = attrs.field(metadata=_INDICES)  # For an item, the row of its batch.
    submitted: Column = attrs.field(metadata=_TIMES)
    head: Column = attrs.field(metadata=_TIMES)  # Nothing on its own stream is before it any more.
    ready: Column = attrs.field(metadata=_TIMES)  # Nor on any other.
    start: Column = attrs.field(metadata=_TIMES)  # Always known.
    joined: Column = attrs.field(metadata=_TIMES)  # The last peer has reached this collective.
    end: Column = attrs.field(metadata=_TIMES)  # Always known: the trace's end, if unfinished.

    def unfinished(self) -> Mask:
        unfinished: Mask = (self.state == SliceState.QUEUED) | (self.state == SliceState.RUNNING)
        return unfinished

    def never_started(self) -> Mask:
        never: Mask = (self.state >= SliceState.QUEUED) & (self.start == self.end)
        return never

    def work_start(self) -> Column:
        """When each task began to work: a collective first waits for its peers."""
        return np.maximum(self.start, self.joined)

    def issued(self) -> Column:
        """When the host handed each task over, which a slow launch call does only at its end."""
        return np.where(self.reason == Reason.HOST, self.ready, self.submitted)

    def shifted(self, offset: int) -> "Tasks":
        def shift(times: Column) -> Column:
            return np.where(times == NO_TIME, NO_TIME, times + offset)

        names = ("submitted", "head", "ready", "start", "joined", "end")
        return attrs.evolve(self, **{name: shift(getattr(self, name)) for name in names})


@attrs.frozen(eq=False)
class Flows(Table):
    """Dependencies between streams: the task `target` is ordered after the task `source`."""

    source: Column = attrs.field(metadata=holding(np.int64))
    target: Column = attrs.field(metadata=holding(np.int64))
    reason: Column = attrs.field(metadata=holding(np.int8))
    inferred: Column = attrs.field(metadata=holding(np.int8))  # 1 if only the timing shows it.


@attrs.frozen(eq=False)
class Samples(Table):
    """Bytes over time."""

    time: Column = attrs.field(metadata=_TIMES)
    in_use: Column = attrs.field(metadata=holding(np.int64))
    reserved: Column = attrs.field(metadata=holding(np.int64))


@attrs.frozen(eq=False)
class Memory:
    """One device's memory curve."""

    rank: int
    device: str
    samples: Samples

    def shifted(self, offset: int) -> "Memory":
        samples = attrs.evolve(self.samples, time=self.samples.time + offset)
        return attrs.evolve(self, samples=samples)


@attrs.frozen(eq=False, kw_only=True)
class Timeline:
    lanes: Sequence[TraceLane]
    labels: Sequence[SliceLabel]
    tasks: Tasks
    flows: Flows
    ranks: Sequence[int]  # Sorted, and never empty.
    meetings: Sequence[str] = ()
    steps: Sequence[StepRange] = ()
    spans: Sequence[SpanPath] = ()
    memory: Sequence[Memory] = ()
    start: int = 0  # The window that is analysed and first shown.
    end: int = 0
    epoch: int = 0  # Time zero, on the wall clock or on the profiler's own.
    ranked: bool = True  # False if the source named no rank, so that another may be given.
    linked: bool = True  # False if there is no telling what its streams waited for.
    has_awaits: bool = (
        True  # False if our own tasks were recorded without the awaits of their host.
    )
    notes: Sequence[str] = ()  # What is missing from the source, or wrong with it.
    prediction: Prediction | None = None

    def categories(self) -> Column:
        """Each task's category."""
        return self._categories

    @functools.cached_property
    def _categories(self) -> Column:
        return self.by_label(operator.attrgetter("category"))

    def work(self) -> Mask:
        """Which slices are work. Some is on no stream, such as the ops of a CPU-only profile."""
        return self.categories() <= Category.COLLECTIVE

    def rows_of(self, category: Category) -> Column:
        return np.flatnonzero(self.categories() == category)

    def batch_or_task(self, rows: Column) -> Column:
        """The same rows, with each item's batch in its place, if it has one."""
        batch = self.tasks.batch[rows]
        return np.where(batch == NO_INDEX, rows, batch)

    def stream_tasks(self) -> Mask:
        """Which slices are tasks of a stream or queue, and so count as its work."""
        on_stream: Mask = self.by_lane(lambda lane: lane.kind != "other") == 1
        return on_stream & self.work()

    def in_window(self) -> Mask:
        """Which slices touch the window. A timeline may also have some from before and after."""
        return (self.tasks.start <= self.end) & (self.tasks.end >= self.start)

    def task_ranks(self) -> Column:
        return self.by_lane(lambda lane: lane.rank)

    def task_devices(self) -> Column:
        """For each task, a number that it shares with those of the same device of the same rank."""
        devices = Numbering[tuple[int, str]]()
        return self.by_lane(lambda lane: devices[lane.rank, lane.device])

    def is_foreign(self) -> Mask:
        foreign: Mask = self.by_lane(lambda lane: lane.foreign) == 1
        return foreign

    def label_of(self, row: int) -> SliceLabel:
        return self.labels[self.tasks.label.item(row)]

    def step_columns(self) -> tuple[Column, Column, Column]:
        """Each step's rank, and when it was opened and closed."""
        rank, opened, closed = (
            np.array([each[1:] for each in self.steps], np.int64).reshape(-1, 3).T
        )
        return rank, opened, closed

    def span_at(self, index: int) -> SpanPath:
        return NO_SPAN if index == NO_INDEX else self.spans[index]

    def noting(self, *notes: str) -> "Timeline":
        return attrs.evolve(self, notes=[*self.notes, *notes])

    def by_label(self, value: Callable[[SliceLabel], int]) -> Column:
        return np.fromiter(map(value, self.labels), np.int32)[self.tasks.label]

    def named(self, matches: Callable[[str], object], among: Mask) -> Mask:
        """Those of the slices whose names match."""
        used = np.flatnonzero(np.bincount(self.tasks.label[among]))
        matching = np.zeros(len(self.labels), bool)
        matching[used] = [bool(matches(self.labels[index].name)) for index in used.tolist()]
        return among & matching[self.tasks.label]

    def by_lane(self, value: Callable[[TraceLane], int]) -> Column:
        return np.array([value(lane) for lane in self.lanes], np.int32)[self.tasks.lane]

    def shifted(self, offset: int) -> "Timeline":
        if not offset:
            return self
        return attrs.evolve(
            self,
            tasks=self.tasks.shifted(offset),
            steps=[step.shifted(offset) for step in self.steps],
            memory=[curve.shifted(offset) for curve in self.memory],
            start=self.start + offset,
            end=self.end + offset,
            epoch=self.epoch - offset,
        )

    def select(self, keep: Mask) -> "Timeline":
        """Only the tasks in `keep`, with their lanes and labels and the flows among them."""
        tasks = self.tasks[keep]
        lanes, lane = _still_used(self.lanes, tasks.lane)
        labels, label = _still_used(self.labels, tasks.label)
        meetings, meeting = _still_used(self.meetings, tasks.meeting)
        steps, step = _still_used(self.steps, tasks.step)
        spans, span = _still_used(self.spans, tasks.span)
        flows = self.flows[keep[self.flows.source] & keep[self.flows.target]]
        moved_to = np.where(keep, np.cumsum(keep) - 1, NO_INDEX)
        return attrs.evolve(
            self,
            lanes=lanes,
            labels=labels,
            meetings=meetings,
            steps=steps,
            spans=spans,
            tasks=attrs.evolve(
                tasks,
                lane=lane,
                label=label,
                meeting=meeting,
                step=step,
                span=span,
                launcher=lookup(moved_to, tasks.launcher),
                batch=lookup(moved_to, tasks.batch),
            ),
            flows=attrs.evolve(flows, source=moved_to[flows.source], target=moved_to[flows.target]),
        )

    def of_rank(self, rank: int) -> "Timeline":
        part = self.select(self.task_ranks() == rank)
        memory = [curve for curve in self.memory if curve.rank == rank]
        return attrs.evolve(part, ranks=[rank], memory=memory)

    def cropped(self, start: int, end: int) -> "Timeline":
        """The tasks that ran or waited in a window. They keep their true times."""
        tasks = self.tasks
        began = np.where(tasks.head == NO_TIME, tasks.start, tasks.head)
        is_point = (tasks.start == tasks.end) & (start <= tasks.start) & (tasks.start <= end)
        part = self.select((began < end) & (tasks.end > start) | is_point)
        memory = []
        for curve in self.memory:
            first, last = np.searchsorted(curve.samples.time, [start, end], "right")
            memory.append(attrs.evolve(curve, samples=curve.samples[max(first - 1, 0) : last]))
        return attrs.evolve(part, start=start, end=end, memory=memory)


Item = TypeVar("Item")


def _still_used(items: Sequence[Item], indices: Column) -> tuple[list[Item], Column]:
    used = np.flatnonzero(np.bincount(indices[indices != NO_INDEX], minlength=len(items)))
    # The extra last entry is where NO_INDEX lands.
    moved_to = np.full(len(items) + 1, NO_INDEX, np.int32)
    moved_to[used] = np.arange(len(used))
    return [items[index] for index in used.tolist()], moved_to[indices]
