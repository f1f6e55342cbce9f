"""The trace model, which every reader fills and every writer and analysis reads.

Tasks are kept as columns, since a trace may hold millions. Times are integer nanoseconds.
"""

import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

Column: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]

NO_TIME = -(2**62)
"""A time that is unknown or has not come. It is earlier than all others, so `max` ignores it."""

NO_INDEX = -1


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


class State(Named):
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


class Label(NamedTuple):
    """All that is text about a task. Tasks that agree on it share one."""

    name: str
    category: Category
    shapes: str = ""
    nbytes: int = 0
    note: str = ""
    source: str = ""
    span: str = ""
    error: str = ""


@attrs.frozen
class Lane:
    """A stream, a queue whose tasks may overlap, or another track, such as a host thread's."""

    rank: int
    device: str
    name: str
    kind: Literal["stream", "queue", "other"]
    foreign: bool = False  # Recorded by another profiler, which says less about waits.


@attrs.frozen(eq=False)
class Table:
    """Columns of one length."""

    def __len__(self) -> int:
        return len(getattr(self, attrs.fields(type(self))[0].name))

    @classmethod
    def of(cls, length: int, **given: ArrayLike) -> Self:
        """A table of the given columns, and of blanks for the rest."""
        columns = {}
        for field in attrs.fields(cls):
            dtype, blank = field.metadata["dtype"], field.metadata["blank"]
            if field.name in given:
                columns[field.name] = np.asarray(given[field.name], dtype)
            else:
                columns[field.name] = np.full(length, blank, dtype)
        return cls(**columns)

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> Self:
        names = list(attrs.fields_dict(cls))
        columns = np.array(rows, np.int64).reshape(len(rows), len(names)).T.copy()
        return cls.of(len(rows), **dict(zip(names, columns, strict=True)))

    @classmethod
    def joined_from(cls, tables: Sequence[Self]) -> Self:
        if not tables:
            return cls.of(0)
        names = attrs.fields_dict(cls)
        return cls(**{name: np.concatenate([getattr(t, name) for t in tables]) for name in names})

    def lists(self) -> list[list[int]]:
        """The columns in order, for a loop in Python."""
        return [column.tolist() for column in attrs.astuple(self, recurse=False)]

    def __getitem__(self, rows: Column | Mask | slice) -> Self:
        names = attrs.fields_dict(type(self))
        return type(self)(**{name: getattr(self, name)[rows] for name in names})


def holding(dtype: type, blank: int = 0) -> dict[str, object]:
    """The metadata of a table's column."""
    return {"dtype": dtype, "blank": blank}


_TIMES = holding(np.int64, NO_TIME)


@attrs.frozen(eq=False)
class Tasks(Table):
    """Every slice. A task's life runs through the times below, in order."""

    lane: Column = attrs.field(metadata=holding(np.int32))
    label: Column = attrs.field(metadata=holding(np.int32))
    state: Column = attrs.field(metadata=holding(np.int8, State.OK))
    # What it waited for between `head` and `ready`.
    reason: Column = attrs.field(metadata=holding(np.int8, Reason.UNKNOWN))
    # Shared by all ranks' parts in one collective.
    meeting: Column = attrs.field(metadata=holding(np.int32, NO_INDEX))
    submitted: Column = attrs.field(metadata=_TIMES)
    head: Column = attrs.field(metadata=_TIMES)  # Nothing on its own stream is before it any more.
    ready: Column = attrs.field(metadata=_TIMES)  # Nor on any other.
    start: Column = attrs.field(metadata=_TIMES)  # Always known.
    joined: Column = attrs.field(metadata=_TIMES)  # The last peer has reached this collective.
    end: Column = attrs.field(metadata=_TIMES)  # Always known: the trace's end, if unfinished.

    def unfinished(self) -> Mask:
        unfinished: Mask = (self.state == State.QUEUED) | (self.state == State.RUNNING)
        return unfinished

    def never_started(self) -> Mask:
        never: Mask = (self.state >= State.QUEUED) & (self.start == self.end)
        return never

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
    lanes: Sequence[Lane]
    labels: Sequence[Label]
    tasks: Tasks
    flows: Flows
    ranks: Sequence[int]  # Sorted, and never empty.
    meetings: Sequence[str] = ()
    memory: Sequence[Memory] = ()
    start: int = 0  # The window that is analysed and first shown.
    end: int = 0
    epoch: int = 0  # Time zero, on the wall clock or on the profiler's own.
    ranked: bool = True  # False if the source named no rank, so that another may be given.
    linked: bool = True  # False if the source doesn't record what its streams waited for.
    notes: Sequence[str] = ()  # What is missing from the source, or wrong with it.

    def categories(self) -> Column:
        """Each task's category."""
        return self.by_label(lambda label: label.category)

    def stream_tasks(self) -> Mask:
        """Which slices are tasks of a stream or queue, and so count as its work."""
        on_stream: Mask = self.by_lane(lambda lane: lane.kind != "other") == 1
        return on_stream & (self.categories() <= Category.COLLECTIVE)

    def by_label(self, value: Callable[[Label], int]) -> Column:
        return np.array([value(label) for label in self.labels], np.int32)[self.tasks.label]

    def by_lane(self, value: Callable[[Lane], int]) -> Column:
        return np.array([value(lane) for lane in self.lanes], np.int32)[self.tasks.lane]

    def rebased(self) -> "Timeline":
        """The same, with time counted from the window's start."""
        return self.shifted(-self.start)

    def shifted(self, offset: int) -> "Timeline":
        if not offset:
            return self
        return attrs.evolve(
            self,
            tasks=self.tasks.shifted(offset),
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
        flows = self.flows[keep[self.flows.source] & keep[self.flows.target]]
        moved_to = np.cumsum(keep) - 1
        return attrs.evolve(
            self,
            lanes=lanes,
            labels=labels,
            meetings=meetings,
            tasks=attrs.evolve(tasks, lane=lane, label=label, meeting=meeting),
            flows=attrs.evolve(flows, source=moved_to[flows.source], target=moved_to[flows.target]),
        )

    def of_rank(self, rank: int) -> "Timeline":
        part = self.select(self.by_lane(lambda lane: lane.rank) == rank)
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
Key = TypeVar("Key", bound=Hashable)


def _still_used(items: Sequence[Item], indices: Column) -> tuple[list[Item], Column]:
    used = np.flatnonzero(np.bincount(indices[indices != NO_INDEX], minlength=len(items)))
    # The extra last entry is where NO_INDEX lands.
    moved_to = np.full(len(items) + 1, NO_INDEX, np.int32)
    moved_to[used] = np.arange(len(used))
    return [items[index] for index in used.tolist()], moved_to[indices]


class Numbering(dict[Key, int], Generic[Key]):
    """Gives each distinct key the next number."""

    def __missing__(self, key: Key) -> int:
        number = self[key] = len(self)
        return number

    def column(self, keys: Iterable[Key]) -> Column:
        return np.fromiter(map(self.__getitem__, keys), np.int32)
