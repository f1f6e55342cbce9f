"""Reads back what `writer` wrote."""

import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated, Literal, TypeAlias

import attrs
import msgspec
import numpy as np

from millstream.base.errors import TraceError
from millstream.tracing.formats.document import Document
from millstream.tracing.formats.times import nanoseconds
from millstream.tracing.formats.writer import VERSION
from millstream.tracing.timeline import (
    NO_INDEX,
    NO_TIME,
    Category,
    Column,
    Flows,
    Label,
    Lane,
    Memory,
    Numbering,
    Reason,
    Samples,
    State,
    Tasks,
    Timeline,
)

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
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


class _Header(msgspec.Struct):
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


class _Args(msgspec.Struct, frozen=True, gc=False):
    id: _Index = NO_INDEX
    stream: _Index = NO_INDEX
    state: str = "ok"
    submitted: float | None = None
    head: float | None = None
    ready: float | None = None
    waited_for: str = "unknown"
    peers_joined: float | None = None
    meeting: str = ""
    shapes: str = ""
    nbytes: int = 0
    note: str = ""
    source: str = ""
    span: str = ""
    error: str = ""
    after: _Index = NO_INDEX
    in_use: _Count = 0
    reserved: _Count = 0


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    id: _Index = NO_INDEX
    ts: float = 0
    dur: float = 0
    args: _Args = _Args()


_DESCRIPTION = attrgetter("name", "cat", *(f"args.{name}" for name in Label._fields[2:]))
_STATES = {state.word: state.value for state in State}
_REASONS = {reason.word: reason.value for reason in Reason}
_CATEGORIES = {category.word: category for category in Category}


def read(document: Document, communication: Sequence[re.Pattern[str]]) -> Timeline:
    header = _read_header(document)
    descriptions = Numbering[tuple[str, ...]]()
    meetings = Numbering[str]({"": 0})
    ids, tasks, flows, samples, curve_ids = [], [], [], [], []
    for batch in document.events(_Event):
        slices = [event for event in batch if event.ph == "X"]
        ids.append(np.array([event.args.id for event in slices], np.int64))
        tasks.append(_tasks(slices, descriptions, meetings))
        rest = [event for event in batch if event.ph != "X"]
        flows.append(_flows([event for event in rest if event.ph == "f"]))
        counts = [event for event in rest if event.ph == "C" and event.name == "memory"]
        curve_ids.append(np.array([event.id for event in counts], np.int64))
        samples.append(_samples(counts))

    labels = [_label(description, communication) for description in descriptions]
    all_tasks, all_samples = Tasks.joined_from(tasks), Samples.joined_from(samples)
    usable = (all_tasks.lane != NO_INDEX) & (all_tasks.lane < len(header.lanes))
    usable &= (all_tasks.start != NO_TIME) & (all_tasks.end >= all_tasks.start)
    document.skipped += int((~usable).sum())
    document.truncated |= len(all_tasks) < header.tasks and not document.skipped
    curve = _joined(curve_ids)
    return Timeline(
        lanes=[Lane(**msgspec.structs.asdict(lane)) for lane in header.lanes],
        labels=labels,
        meetings=list(meetings)[1:],
        tasks=all_tasks if usable.all() else all_tasks[usable],
        flows=_between_rows(Flows.joined_from(flows), _joined(ids)[usable]),
        memory=[
            Memory(each.rank, each.device, all_samples[curve == index])
            for index, each in enumerate(header.memory)
        ],
        ranks=sorted({*header.ranks, *(each.rank for each in header.lanes)}) or [0],
        ranked=header.ranked,
        linked=header.linked,
        start=header.start_ns,
        end=max(header.start_ns, header.end_ns),
        epoch=int(header.epoch_ns),
        notes=header.notes,
    )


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


def _label(description: tuple[str, ...], communication: Sequence[re.Pattern[str]]) -> Label:
    name, word, *details = description
    category = _CATEGORIES.get(word, Category.ANNOTATION)
    if category < Category.COLLECTIVE and any(pattern.search(name) for pattern in communication):
        category = Category.COLLECTIVE
    return Label._make((name, category, *details))


def _joined(columns: Sequence[Column]) -> Column:
    return np.concatenate([np.zeros(0, np.int64), *columns])


def _tasks(
    slices: list[_Event], descriptions: Numbering[tuple[str, ...]], meetings: Numbering[str]
) -> Tasks:
    args = [event.args for event in slices]
    start = nanoseconds([event.ts for event in slices])
    return Tasks.of(
        len(slices),
        lane=[each.stream for each in args],
        label=descriptions.column(map(_DESCRIPTION, slices)),
        state=[_STATES.get(each.state, State.OK) for each in args],
        reason=[_REASONS.get(each.waited_for, Reason.UNKNOWN) for each in args],
        meeting=meetings.column([each.meeting for each in args]) - 1,
        submitted=nanoseconds([each.submitted for each in args]),
        head=nanoseconds([each.head for each in args]),
        ready=nanoseconds([each.ready for each in args]),
        start=start,
        joined=nanoseconds([each.peers_joined for each in args]),
        end=start + nanoseconds([event.dur for event in slices]),
    )


def _flows(finishes: list[_Event]) -> Flows:
    return Flows.of(
        len(finishes),
        source=[event.args.after for event in finishes],
        target=[event.args.id for event in finishes],
        reason=[_REASONS.get(event.name, Reason.UNKNOWN) for event in finishes],
    )


def _samples(counts: list[_Event]) -> Samples:
    return Samples.of(
        len(counts),
        time=nanoseconds([event.ts for event in counts]),
        in_use=[event.args.in_use for event in counts],
        reserved=[event.args.reserved for event in counts],
    )


def _between_rows(flows: Flows, ids: Column) -> Flows:
    """Flows between ids as flows between rows. The two differ if events were lost or moved."""
    if not len(ids):
        return Flows.of(0)
    order = np.argsort(ids, kind="stable")
    source, target = (
        order[np.searchsorted(ids[order], wanted).clip(max=len(ids) - 1)]
        for wanted in (flows.source, flows.target)
    )
    found = (ids[source] == flows.source) & (ids[target] == flows.target)
    return attrs.evolve(flows, source=source, target=target)[found]
