"""Reads back what `writer` wrote."""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import attrs
import msgspec
import numpy as np

from millstream.base.errors import TraceError
from millstream.tracing.formats.document import Document
from millstream.tracing.formats.times import nanoseconds
from millstream.tracing.formats.writer import VERSION
from millstream.tracing.model.columns import NO_INDEX, NO_TIME, Column, Numbering, lookup
from millstream.tracing.model.peers import stranded_parts, with_peer_flows
from millstream.tracing.model.steps import with_steps
from millstream.tracing.model.timeline import (
    NO_SPAN,
    Category,
    Flows,
    Memory,
    Nesting,
    Prediction,
    Reason,
    Samples,
    SliceLabel,
    SliceState,
    SpanPath,
    StepRange,
    Tasks,
    Timeline,
    TraceLane,
)

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Description: TypeAlias = tuple[Any, ...]  # A label, with its category still a word.
_Time: TypeAlias = Annotated[int, msgspec.Meta(ge=-(2**62), lt=2**62)]
_Index: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Versioned(msgspec.Struct):
    version: int


class _Lane(msgspec.Struct):
    rank: _Index
    device: str
    name: str
    kind: Literal["stream", "queue", "other"]
    foreign: bool


class _Device(msgspec.Struct):
    rank: _Index
    device: str


class _Step(msgspec.Struct, gc=False):
    name: str
    rank: _Index
    opened_ns: _Time = NO_TIME
    closed_ns: _Time = NO_TIME


class _Prediction(msgspec.Struct):
    factors: dict[str, float]
    recorded_ns: _Count


class _Header(msgspec.Struct):
    version: int
    tasks: int
    epoch_ns: int | float  # As `jq` leaves it.
    start_ns: _Count
    end_ns: _Count
    ranks: list[_Index]
    ranked: bool
    linked: bool
    notes: list[str]
    lanes: list[_Lane]
    memory: list[_Device]
    has_awaits: bool = False
    steps: list[_Step] = []
    prediction: _Prediction | None = None


class _OwnArgs(msgspec.Struct, frozen=True, gc=False):
    id: _Index = NO_INDEX
    stream: _Index = NO_INDEX
    state: str = "ok"
    submitted: float | None = math.nan  # NumPy converts this faster than None.
    head: float | None = math.nan
    ready: float | None = math.nan
    waited_for: str = "unknown"
    peers_joined: float | None = math.nan
    meeting: str = ""
    shapes: str = ""
    nbytes: int = 0
    note: str = ""
    source: str = ""
    span: str = ""
    nesting: Nesting = ()
    error: str = ""
    op: str = ""
    stack: str = ""
    on_loop: bool = False
    step: _Index = NO_INDEX
    launcher: _Index = NO_INDEX
    batch: _Index = NO_INDEX
    after: _Index = NO_INDEX
    inferred: bool = False
    in_use: _Count = 0
    reserved: _Count = 0


class _OwnEvent(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    id: _Index = NO_INDEX
    ts: float = 0
    dur: float = 0
    args: _OwnArgs = _OwnArgs()


_DESCRIPTION = operator.attrgetter(
    "name", "cat", *(f"args.{field}" for field in SliceLabel._fields[2:])
)
_SPAN = operator.attrgetter("span", "nesting")
_STATES = {state.word: state.value for state in SliceState}
_REASONS = {reason.word: reason.value for reason in Reason}
_CATEGORIES = {category.word: category for category in Category}


def read(document: Document, communication: Sequence[re.Pattern[str]]) -> Timeline:
    header = _read_header(document)
    descriptions = Numbering[_Description]()
    meetings, spans = Numbering[str]({"": 0}), Numbering[tuple[str, Nesting]]({NO_SPAN: 0})
    ids, tasks, flows, samples, curve_ids = [], [], [], [], []
    for batch in document.events(_OwnEvent):
        slices = [event for event in batch if event.ph == "X"]
        ids.append(np.array([event.args.id for event in slices], np.int64))
        tasks.append(_tasks(slices, descriptions, meetings, spans))
        rest = [event for event in batch if event.ph != "X"]
        flows.append(_flows([event for event in rest if event.ph == "f"]))
        counts = [event for event in rest if event.ph == "C" and event.name == "memory"]
        curve_ids.append(np.array([event.id for event in counts], np.int64))
        samples.append(_samples(counts))

    labels = _labels(descriptions, communication)
    all_tasks, all_samples = Tasks.joined_from(tasks), Samples.joined_from(samples)
    usable = (all_tasks.lane != NO_INDEX) & (all_tasks.lane < len(header.lanes))
    usable &= (all_tasks.start != NO_TIME) & (all_tasks.end >= all_tasks.start)
    document.skipped += int((~usable).sum())
    document.truncated |= len(all_tasks) < header.tasks and not document.skipped
    curve = _joined(curve_ids)
    all_tasks = all_tasks if usable.all() else all_tasks[usable]
    row_of = _row_finder(_joined(ids)[usable])
    links = Flows.joined_from(flows)
    links = attrs.evolve(links, source=row_of(links.source), target=row_of(links.target))
    step = np.where(all_tasks.step < len(header.steps), all_tasks.step, NO_INDEX)
    named: tuple[_Lane | _Step | _Device, ...] = (*header.lanes, *header.steps, *header.memory)
    predicted = header.prediction
    timeline = Timeline(
        lanes=[TraceLane(**msgspec.structs.asdict(lane)) for lane in header.lanes],
        labels=labels,
        meetings=list(meetings)[1:],
        steps=[StepRange(*msgspec.structs.astuple(step)) for step in header.steps],
        spans=[SpanPath(*span) for span in spans][1:],
        tasks=attrs.evolve(
            all_tasks, step=step, launcher=row_of(all_tasks.launcher), batch=row_of(all_tasks.batch)
        ),
        flows=links[(links.source != NO_INDEX) & (links.target != NO_INDEX)],
        memory=[
            Memory(each.rank, each.device, all_samples[curve == index])
            for index, each in enumerate(header.memory)
        ],
        ranks=sorted({*header.ranks, *(each.rank for each in named)}) or [0],
        ranked=header.ranked,
        linked=header.linked,
        has_awaits=header.has_awaits or all(lane.foreign for lane in header.lanes),
        start=header.start_ns,
        end=max(header.start_ns, header.end_ns),
        epoch=int(header.epoch_ns),
        notes=header.notes,
        prediction=Prediction(predicted.factors, predicted.recorded_ns) if predicted else None,
    )
    return _from_version_1(timeline) if header.version == 1 else timeline


def _from_version_1(timeline: Timeline) -> Timeline:
    """Version 1 has no steps, and blames a hung collective on the last rank that did come."""
    return with_steps(with_peer_flows(timeline) if stranded_parts(timeline).any() else timeline)


def _read_header(document: Document) -> _Header:
    versioned = document.field("millstream", _Versioned)
    if versioned and versioned.version > VERSION:
        raise TraceError(
            f"has format version {versioned.version}, and this millstream reads up to {VERSION}; "
            "upgrade millstream"
        )
    header = document.field("millstream", _Header)
    if header is None:
        raise TraceError('has a damaged "millstream" header')
    return header


def _labels(
    descriptions: Iterable[_Description], communication: Sequence[re.Pattern[str]]
) -> list[SliceLabel]:
    @functools.cache
    def category(name: str, word: str) -> Category:
        given = _CATEGORIES.get(word, Category.ANNOTATION)
        talks = given < Category.COLLECTIVE and any(each.search(name) for each in communication)
        return Category.COLLECTIVE if talks else given

    return [SliceLabel._make((each[0], category(*each[:2]), *each[2:])) for each in descriptions]


def _joined(columns: Sequence[Column]) -> Column:
    return np.concatenate([np.zeros(0, np.int64), *columns])


def _tasks(
    slices: list[_OwnEvent],
    descriptions: Numbering[_Description],
    meetings: Numbering[str],
    spans: Numbering[tuple[str, Nesting]],
) -> Tasks:
    args = [event.args for event in slices]
    start = nanoseconds([event.ts for event in slices])
    return Tasks.of(
        len(slices),
        lane=[each.stream for each in args],
        label=descriptions.column(map(_DESCRIPTION, slices)),
        state=[_STATES.get(each.state, SliceState.OK) for each in args],
        reason=[_REASONS.get(each.waited_for, Reason.UNKNOWN) for each in args],
        meeting=meetings.column([each.meeting for each in args]) - 1,
        step=[each.step for each in args],
        span=spans.column(map(_SPAN, args)) - 1,
        launcher=[each.launcher for each in args],
        batch=[each.batch for each in args],
        submitted=nanoseconds([each.submitted for each in args]),
        head=nanoseconds([each.head for each in args]),
        ready=nanoseconds([each.ready for each in args]),
        start=start,
        joined=nanoseconds([each.peers_joined for each in args]),
        end=start + nanoseconds([event.dur for event in slices]),
    )


def _flows(finishes: list[_OwnEvent]) -> Flows:
    return Flows.of(
        len(finishes),
        source=[event.args.after for event in finishes],
        target=[event.args.id for event in finishes],
        reason=[_REASONS.get(event.name, Reason.UNKNOWN) for event in finishes],
        inferred=[event.args.inferred for event in finishes],
    )


def _samples(counts: list[_OwnEvent]) -> Samples:
    return Samples.of(
        len(counts),
        time=nanoseconds([event.ts for event in counts]),
        in_use=[event.args.in_use for event in counts],
        reserved=[event.args.reserved for event in counts],
    )


def _row_finder(ids: Column) -> Callable[[Column], Column]:
    """Gives the rows that have certain ids. The two differ if events were lost or moved."""
    order = np.argsort(ids, kind="stable")
    in_order = ids[order]

    def rows(wanted: Column) -> Column:
        found = lookup(order, np.searchsorted(in_order, wanted))
        return np.where((wanted != NO_INDEX) & (lookup(ids, found) == wanted), found, NO_INDEX)

    return rows
