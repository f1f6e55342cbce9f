"""Reads another profiler's Chrome trace.

Events are first gathered into columns, with no step of Python for each. What they mean is decided
afterwards, once for each distinct place and name, since the metadata may well come last.
"""

import collections
import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import attrs
import msgspec
import numpy as np

from millstream.base.errors import TraceError
from millstream.tracing.formats.dialects import Dialects, Meaning, Names, Place, Scalar
from millstream.tracing.formats.document import Document
from millstream.tracing.formats.launches import StreamWait, with_launches_and_waits
from millstream.tracing.formats.times import nanoseconds, parse_nanoseconds
from millstream.tracing.timeline import (
    NO_TIME,
    Category,
    Column,
    Flows,
    Label,
    Lane,
    Memory,
    Numbering,
    Samples,
    State,
    Table,
    Tasks,
    Timeline,
    holding,
)


class _Args(msgspec.Struct, frozen=True, gc=False):
    stream: Scalar = None
    task_type: Scalar = msgspec.field(name="Task Type", default=None)
    type: Scalar = None
    correlation: Scalar = None
    correlation_id: Scalar = None
    name: Any = None
    labels: Any = None
    wait_on_stream: Scalar = None
    recorded_by: Scalar = msgspec.field(name="wait_on_cuda_event_record_corr_id", default=None)
    allocated: int | None = msgspec.field(name="Total Allocated", default=None)
    reserved: int | None = msgspec.field(name="Total Reserved", default=None)
    device_type: Scalar = msgspec.field(name="Device Type", default=None)
    device_id: Scalar = msgspec.field(name="Device Id", default=None)


class _Event(msgspec.Struct, gc=False):
    ph: Scalar = None
    cat: Scalar = None
    name: Scalar = ""
    pid: Scalar = None
    tid: Scalar = None
    ts: msgspec.Raw = msgspec.Raw(b"null")
    dur: float | None = None
    args: _Args = _Args()


class _Distributed(msgspec.Struct):
    rank: int


_PLACE = attrgetter("ph", "cat", "pid", "tid", "args.stream", "args.task_type", "args.type")
_SLICE_PHASES = frozenset("XBE")


@attrs.frozen(eq=False)
class _Slices(Table):
    place: Column = attrs.field(metadata=holding(np.int32))
    name: Column = attrs.field(metadata=holding(np.int32))
    start: Column = attrs.field(metadata=holding(np.int64))
    duration: Column = attrs.field(metadata=holding(np.int64))
    # Shared by a task and the host's call that launched it. Zero if there is none.
    correlation: Column = attrs.field(metadata=holding(np.int64))


class _Gathered:
    def __init__(self) -> None:
        self.places = Numbering[tuple[Scalar, ...]]()
        self.slice_names = Numbering[Scalar]()
        self.names = Names()
        self.slices: list[_Slices] = []
        self.waits: list[StreamWait] = []
        self.memory: dict[str, list[Samples]] = collections.defaultdict(list)
        self.has_events = False

    def add(self, batch: list[_Event]) -> None:
        self.has_events = self.has_events or any(event.ph for event in batch)
        slices = [event for event in batch if event.ph in _SLICE_PHASES]
        if len(slices) < len(batch):
            for event in [event for event in batch if event.ph == "M"]:
                self._add_name(event)
            self._add_memory([event for event in batch if event.args.allocated is not None])
        args = [event.args for event in slices]
        for event in [event for event in slices if event.args.recorded_by is not None]:
            self._add_wait(event)
        # Hashing keeps an integer as it is, and makes one of JAX's strings.
        correlations = [hash(each.correlation or each.correlation_id or 0) for each in args]
        self.slices.append(
            _Slices.of(
                len(slices),
                place=self.places.column(map(_PLACE, slices)),
                name=self.slice_names.column([event.name for event in slices]),
                start=parse_nanoseconds([event.ts for event in slices]),
                duration=nanoseconds([event.dur for event in slices]),
                correlation=correlations,
            )
        )

    def _add_name(self, event: _Event) -> None:
        pid, args = str(event.pid), event.args
        if event.name == "process_name" and args.name is not None:
            self.names.processes[pid] = str(args.name).strip()
        elif event.name == "process_labels" and args.labels is not None:
            self.names.labels[pid] = str(args.labels).strip()
        elif event.name == "thread_name" and args.name is not None:
            self.names.threads[pid, str(event.tid)] = str(args.name).strip()

    def _add_wait(self, event: _Event) -> None:
        args = event.args
        if event.name == "Stream Wait Event":
            waiting, awaited = (str(event.pid), str(args.stream)), str(args.wait_on_stream)
            calls = hash(args.correlation), hash(args.recorded_by)
            self.waits.append(StreamWait(waiting, (str(event.pid), awaited), *calls))

    def _add_memory(self, events: list[_Event]) -> None:
        by_device = collections.defaultdict(list)
        for event in events:
            by_device[event.args.device_type, event.args.device_id].append(event)
        for (kind, number), own in by_device.items():
            sizes = [(event.args.allocated, event.args.reserved or 0) for event in own]
            in_use, reserved = np.array(sizes, np.float64).clip(0, 2**62).T
            time = parse_nanoseconds([event.ts for event in own])
            samples = Samples.of(len(own), time=time, in_use=in_use, reserved=reserved)
            self.memory[f"GPU {number}" if kind else "CPU"].append(samples[time != NO_TIME])


def read(document: Document, communication: Sequence[re.Pattern[str]]) -> Timeline:
    gathered = _Gathered()
    for batch in document.events(_Event):
        gathered.add(batch)
        if not gathered.has_events and (batch or document.skipped):
            raise TraceError('is not a trace: its entries are not events with a "ph"')

    places = [Place._make(place) for place in gathered.places]
    slices = _Slices.joined_from(gathered.slices)
    gathered.slices.clear()
    timed = slices.start != NO_TIME
    if not timed.all():
        document.skipped += int((~timed).sum())
        slices = slices[timed]
    slices, state = _pair_begins_with_ends(slices, places)

    info = document.field("distributedInfo", _Distributed)
    rank = info.rank if info and 0 <= info.rank < 2**31 else None
    dialects = Dialects(gathered.names, communication)
    meanings = [dialects.meaning(place) for place in places]
    lanes, lane_of_place = _lanes(places, meanings, rank or 0)
    labels, label = _labels(slices, meanings, list(gathered.slice_names), dialects)

    origin = int(slices.start.min()) if len(slices) else 0
    start = slices.start - origin
    end = start + slices.duration.clip(0, 2**62 - 1 - start)
    lane = np.array(lane_of_place, np.int32)[slices.place]
    timeline = Timeline(
        lanes=lanes,
        labels=labels,
        tasks=Tasks.of(len(slices), lane=lane, label=label, state=state, start=start, end=end),
        flows=Flows.of(0),
        memory=[
            _curve(rank or 0, device, parts).shifted(-origin)
            for device, parts in gathered.memory.items()
        ],
        ranks=[rank or 0],
        ranked=rank is not None,
        end=int(end.max(initial=0)),
        epoch=origin + (document.field("baseTimeNanoseconds", int) or 0),
    )
    streams = {
        (str(place.pid), str(place.stream)): index
        for place, meaning, index in zip(places, meanings, lane_of_place, strict=True)
        if meaning.on_stream
    }
    return with_launches_and_waits(timeline, slices.correlation, gathered.waits, streams)


def _curve(rank: int, device: str, parts: list[Samples]) -> Memory:
    samples = Samples.joined_from(parts)
    return Memory(rank, device, samples[np.argsort(samples.time, kind="stable")])


def _pair_begins_with_ends(slices: _Slices, places: list[Place]) -> tuple[_Slices, Column]:
    """Makes a slice of each B event. One that is never closed runs to the end, unfinished."""
    state = np.full(len(slices), State.OK, np.int8)
    if all(place.phase == "X" for place in places):
        return slices, state
    phase = np.array([ord(str(place.phase)) for place in places], np.uint8)[slices.place]
    threads = Numbering[tuple[str, str]]()
    thread = threads.column((str(place.pid), str(place.tid)) for place in places)[slices.place]
    rows = np.flatnonzero(phase != ord("X"))
    rows = rows[np.lexsort((slices.start[rows], thread[rows]))]

    # A begin and its end are neighbours among the events of one thread at one depth.
    step = np.where(phase[rows] == ord("B"), 1, -1)
    depth = np.cumsum(step) + (step < 0)
    order = np.lexsort((depth, thread[rows]))
    rows, depth = rows[order], depth[order]
    begins, ends = rows[:-1], rows[1:]
    paired = (phase[begins] == ord("B")) & (phase[ends] == ord("E"))
    paired &= (thread[begins] == thread[ends]) & (depth[:-1] == depth[1:])
    begins, ends = begins[paired], ends[paired]

    last = (slices.start + slices.duration.clip(0)).max(initial=NO_TIME)
    duration = np.where(phase == ord("B"), last - slices.start, slices.duration)
    duration[begins] = slices.start[ends] - slices.start[begins]
    state[phase == ord("B")] = State.RUNNING
    state[begins] = State.OK
    kept = phase != ord("E")
    return attrs.evolve(slices, duration=duration)[kept], state[kept]


def _lanes(places: list[Place], meanings: list[Meaning], rank: int) -> tuple[list[Lane], list[int]]:
    """A lane for each thread, which is a stream if any of its events says so."""
    threads = [(str(place.pid), str(place.tid)) for place in places]
    best: dict[tuple[str, str], Meaning] = {}
    for thread, meaning in zip(threads, meanings, strict=True):
        if thread not in best or (meaning.on_stream and not best[thread].on_stream):
            best[thread] = meaning

    def natural_order(thread: tuple[str, str]) -> list[str]:
        words = re.split(r"(\d+)", f"{best[thread].device} {best[thread].lane}")
        return [word.zfill(20) if word.isdecimal() else word for word in words]

    numbers = {thread: number for number, thread in enumerate(sorted(best, key=natural_order))}
    lanes = [
        Lane(rank, each.device, each.lane, "stream" if each.on_stream else "other", foreign=True)
        for each in map(best.__getitem__, numbers)
    ]
    return lanes, [numbers[thread] for thread in threads]


def _labels(
    slices: _Slices, meanings: list[Meaning], names: list[Scalar], dialects: Dialects
) -> tuple[list[Label], Column]:
    roles = Numbering[tuple[Category, bool, bool]]()
    role = roles.column((each.category, each.on_stream, each.by_name) for each in meanings)
    pairs = slices.name.astype(np.int64) * len(roles) + role[slices.place]
    used = np.flatnonzero(np.bincount(pairs))
    labels, role_list = [], list(roles)
    for pair in used.tolist():
        name = str(names[pair // len(roles)])
        category, on_stream, by_name = role_list[pair % len(roles)]
        if on_stream and category <= Category.COLLECTIVE:
            category = dialects.category(name, category, by_name)
        labels.append(Label(name, category))
    number = np.zeros(len(names) * len(roles), np.int32)
    number[used] = np.arange(len(used))
    return labels, number[pairs]
