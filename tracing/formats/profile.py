"""Another profiler's slices, as its reader gathers them, and the timeline that they make.

What slices mean is decided once for each distinct place and name, not once for each slice.
"""

import re
from collections.abc import Sequence

import attrs
import numpy as np

from millstream.tracing.formats.backward import OpStart, forward_ops
from millstream.tracing.formats.callers import Details, with_callers
from millstream.tracing.formats.dialects import Dialects, HostRole, Meaning, Names, Place, Scalar
from millstream.tracing.formats.impossible import without_impossible_times
from millstream.tracing.formats.launches import StreamWait, with_launches_and_waits
from millstream.tracing.formats.slices import Slices
from millstream.tracing.model import kernel_names
from millstream.tracing.model.columns import NEVER, Column, Numbering, distinct, outermost
from millstream.tracing.model.steps import with_steps
from millstream.tracing.model.timeline import (
    Category,
    Flows,
    Memory,
    Samples,
    SliceLabel,
    Tasks,
    Timeline,
    TraceLane,
)

_HOST_COLLECTIVE = re.compile(r"(gloo|mpi|ucc):\w")


@attrs.frozen(kw_only=True)
class Profile:
    """One process, or one rank. The slices' columns are indices into the lists."""

    slices: Slices
    places: Sequence[Place]
    slice_names: Sequence[Scalar]
    details: Sequence[Details]  # The first is empty.
    names: Names
    waits: Sequence[StreamWait] = ()
    memory: dict[str, Samples] = attrs.field(factory=dict)  # By device.
    # From each forward op to its op in the backward pass.
    autograd: Sequence[tuple[OpStart, OpStart]] = ()
    notes: Sequence[str] = ()
    rank: int | None = None
    epoch: int = 0


def to_timeline(profile: Profile, communication: Sequence[re.Pattern[str]]) -> Timeline:
    dialects, places, rank = Dialects(profile.names), profile.places, profile.rank or 0
    meanings = [dialects.meaning(place) for place in places]
    role = np.array([meaning.role for meaning in meanings], np.int8)
    slices = profile.slices
    if HostRole.PROFILER in role:
        slices = slices[role[slices.place] != HostRole.PROFILER]

    lanes, lane_of_place = _lanes(places, meanings, rank)
    lane = np.array(lane_of_place, np.int32)[slices.place]
    labels, label = _labels(slices, meanings, profile.slice_names, communication)
    category = np.array([each.category for each in labels], np.int8)[label]
    on_stream = np.array([meaning.on_stream for meaning in meanings], bool)[slices.place]
    is_task = on_stream & (category <= Category.COLLECTIVE)
    slices, keep, notes = without_impossible_times(
        slices, lane, category, is_task, lambda row: labels[label[row]].name
    )
    if notes:
        slices, lane, label = slices[keep], lane[keep], label[keep]
    role = role[slices.place]

    origin = int(slices.start.min()) if len(slices) else 0
    start = slices.start - origin
    end = start + slices.duration.clip(0, NEVER - 1 - start)
    timeline = Timeline(
        lanes=lanes,
        labels=labels,
        tasks=Tasks.of(
            len(slices), lane=lane, label=label, state=slices.state, start=start, end=end
        ),
        flows=Flows.of(0),
        memory=[_curve(rank, *each, origin) for each in profile.memory.items()],
        ranks=[rank],
        ranked=profile.rank is not None,
        end=int(end.max(initial=0)),
        epoch=origin + profile.epoch,
        notes=[*profile.notes, *notes],
    )

    streams = {
        (str(place.pid), str(place.stream)): index
        for place, meaning, index in zip(places, meanings, lane_of_place, strict=True)
        if meaning.on_stream
    }
    if streams:
        timeline = with_launches_and_waits(timeline, slices.correlation, profile.waits, streams)
    else:
        timeline = _with_host_work(timeline, role, communication)
    threads = {
        (str(place.pid), str(place.tid)): index
        for place, index in zip(places, lane_of_place, strict=True)
    }
    is_op = role == HostRole.OP
    forward = forward_ops(timeline, is_op, slices.sequence, profile.autograd, threads, origin)
    return with_steps(with_callers(timeline, role, slices.details, profile.details, forward))


def _curve(rank: int, device: str, samples: Samples, origin: int) -> Memory:
    samples = samples[np.argsort(samples.time, kind="stable")]
    return Memory(rank, device, attrs.evolve(samples, time=(samples.time - origin).clip(0)))


def _lanes(
    places: Sequence[Place], meanings: list[Meaning], rank: int
) -> tuple[list[TraceLane], list[int]]:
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
        TraceLane(
            rank, each.device, each.lane, "stream" if each.on_stream else "other", foreign=True
        )
        for each in map(best.__getitem__, numbers)
    ]
    return lanes, [numbers[thread] for thread in threads]


def _labels(
    slices: Slices,
    meanings: list[Meaning],
    names: Sequence[Scalar],
    communication: Sequence[re.Pattern[str]],
) -> tuple[list[SliceLabel], Column]:
    kinds = Numbering[Meaning]()
    kind = kinds.column(meaning._replace(device="", lane="") for meaning in meanings)[slices.place]
    examples, label = distinct(slices.name, kind)
    labels, kind_list = [], list(kinds)
    for name, number in zip(slices.name[examples].tolist(), kind[examples].tolist(), strict=True):
        text, meaning = str(names[name]), kind_list[number]
        category = meaning.by_name(text) if meaning.by_name else meaning.category
        if meaning.on_stream and category < Category.COLLECTIVE:
            if kernel_names.is_communication(text) or _matches(communication, text):
                category = Category.COLLECTIVE
            elif (marker := kernel_names.marker_category(text)) is not None:
                category = marker
        labels.append(SliceLabel(text, category))
    return labels, label


def _matches(patterns: Sequence[re.Pattern[str]], name: str) -> bool:
    return any(pattern.search(name) for pattern in patterns)


def _with_host_work(
    timeline: Timeline, role: Column, communication: Sequence[re.Pattern[str]]
) -> Timeline:
    """In a profile without a device, the work is the host's outermost ops and its collectives."""
    if HostRole.OP not in role:
        return timeline
    tasks, patterns = timeline.tasks, [_HOST_COLLECTIVE, *communication]
    talks = timeline.named(lambda name: _matches(patterns, name), role == HostRole.RANGE)
    rows = np.flatnonzero((role == HostRole.OP) | talks)
    rows = rows[outermost(tasks.lane[rows], tasks.start[rows], tasks.end[rows])]
    as_work = [
        SliceLabel(name, Category.COLLECTIVE if _matches(patterns, name) else Category.FUNCTION)
        for name, *_ in timeline.labels
    ]
    label, submitted = tasks.label.copy(), tasks.submitted.copy()
    label[rows] += len(timeline.labels)
    submitted[rows] = tasks.start[rows]
    tasks = attrs.evolve(tasks, label=label, submitted=submitted)
    return attrs.evolve(timeline, labels=[*timeline.labels, *as_work], tasks=tasks)
