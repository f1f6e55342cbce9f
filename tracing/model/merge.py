"""Puts several files on one timeline."""

import collections
import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from millstream.tracing.model.columns import NO_INDEX, NO_TIME, Numbering, lookup
from millstream.tracing.model.peers import with_peer_flows
from millstream.tracing.model.ring import DROPPED
from millstream.tracing.model.timeline import (
    Category,
    Flows,
    SliceLabel,
    SliceState,
    SpanPath,
    StepRange,
    Tasks,
    Timeline,
    TraceLane,
)


def merge(timelines: Sequence[Timeline]) -> Timeline:
    if len(timelines) == 1:
        return timelines[0]
    ordered = sorted(_with_ranks(timelines), key=lambda timeline: timeline.ranks[0])
    joined = _join(_aligned(ordered))
    return with_peer_flows(_match_foreign_collectives(joined.shifted(-_beginning(joined))))


def _beginning(timeline: Timeline) -> int:
    """The earliest time, which is before the window if older tasks were dropped or cropped."""
    return int(timeline.tasks.start.min(initial=timeline.start))


def _with_ranks(timelines: Sequence[Timeline]) -> list[Timeline]:
    """Gives the files that name no rank the free numbers, in order."""
    taken = {rank for timeline in timelines if timeline.ranked for rank in timeline.ranks}
    free = (rank for rank in itertools.count() if rank not in taken)
    return [each if each.ranked else _as_rank(each, next(free)) for each in timelines]


def _as_rank(timeline: Timeline, rank: int) -> Timeline:
    return attrs.evolve(
        timeline,
        ranks=[rank],
        lanes=[attrs.evolve(lane, rank=rank) for lane in timeline.lanes],
        steps=[step._replace(rank=rank) for step in timeline.steps],
        memory=[attrs.evolve(curve, rank=rank) for curve in timeline.memory],
    )


def _aligned(timelines: Sequence[Timeline]) -> list[Timeline]:
    """The timelines on the first one's clock.

    Wall clocks are trusted as far as the collectives allow: no rank sees all its peers join before
    each of them has. That bounds the offset from both sides, to within the fastest exchange.
    """
    placed: list[Timeline] = []
    seen: dict[str, tuple[int, int]] = {}  # The latest arrival, and the earliest sight of all.
    for timeline in timelines:
        offset = timeline.epoch - (placed or timelines)[0].epoch
        meetings = _meeting_times(timeline)
        is_new_rank = all(set(other.ranks).isdisjoint(timeline.ranks) for other in placed)
        shared = [(seen[key], own) for key, own in meetings.items() if key in seen]
        if is_new_rank and shared:
            lowest = max(theirs[0] - own[1] for theirs, own in shared)
            highest = min(theirs[1] - own[0] for theirs, own in shared)
            if not lowest <= offset <= highest:
                offset = (lowest + highest) // 2
        elif placed and (is_new_rank or abs(offset) > 2**60):
            start, end = timeline.start + offset, timeline.end + offset
            if all(end < other.start or other.end < start for other in placed):
                offset = placed[0].start - timeline.start
                note = "Some files share no time with the others, so they were moved to the start."
                timeline = timeline.noting(note)
        for key, (arrived, joined) in meetings.items():
            before = seen.get(key, (arrived + offset, joined + offset))
            seen[key] = max(before[0], arrived + offset), min(before[1], joined + offset)
        placed.append(timeline.shifted(offset))
    return placed


def _meeting_times(timeline: Timeline) -> dict[str, tuple[int, int]]:
    tasks = timeline.tasks
    is_ok = tasks.state == SliceState.OK
    met = tasks[(tasks.meeting != NO_INDEX) & (tasks.joined != NO_TIME) & is_ok]
    keys = [timeline.meetings[index] for index in met.meeting.tolist()]
    return dict(zip(keys, zip(met.start.tolist(), met.joined.tolist(), strict=True), strict=True))


def _join(timelines: Sequence[Timeline]) -> Timeline:
    # Files of one rank, such as a profiler's successive windows, continue each other's lanes.
    lanes, labels, meetings = (
        Numbering[tuple[TraceLane, int]](),
        Numbering[SliceLabel](),
        Numbering[str](),
    )
    tasks, flows, rows_before = [], [], 0
    steps: list[StepRange] = []
    spans = Numbering[SpanPath]()
    for timeline in timelines:
        namesakes: dict[TraceLane, itertools.count[int]] = collections.defaultdict(itertools.count)
        lane = lanes.column((each, next(namesakes[each])) for each in timeline.lanes)
        label = labels.column(timeline.labels)
        own, links = timeline.tasks, timeline.flows
        row = np.arange(len(own)) + rows_before
        tasks.append(
            attrs.evolve(
                own,
                lane=lane[own.lane],
                label=label[own.label],
                meeting=lookup(meetings.column(timeline.meetings), own.meeting),
                step=lookup(np.arange(len(timeline.steps)) + len(steps), own.step),
                span=lookup(spans.column(timeline.spans), own.span),
                launcher=lookup(row, own.launcher),
                batch=lookup(row, own.batch),
            )
        )
        source, target = links.source + rows_before, links.target + rows_before
        flows.append(attrs.evolve(links, source=source, target=target))
        rows_before += len(own)
        steps += timeline.steps
    return Timeline(
        lanes=[lane for lane, _ in lanes],
        labels=list(labels),
        meetings=list(meetings),
        steps=steps,
        spans=list(spans),
        tasks=Tasks.joined_from(tasks),
        flows=Flows.joined_from(flows),
        memory=[curve for each in timelines for curve in each.memory],
        ranks=sorted({rank for each in timelines for rank in each.ranks}),
        start=_window_start(timelines),
        end=max(each.end for each in timelines),
        epoch=timelines[0].epoch,
        linked=all(each.linked for each in timelines),
        has_awaits=all(each.has_awaits for each in timelines),
        notes=list(dict.fromkeys(note for each in timelines for note in each.notes)),
    )


def _window_start(timelines: Sequence[Timeline]) -> int:
    """Where the first file begins, or later if a rank has dropped its older tasks."""
    by_start = sorted(timelines, key=lambda timeline: timeline.start)
    first_of_rank = {rank: each for each in reversed(by_start) for rank in each.ranks}
    whole_from = (each.start for each in first_of_rank.values() if DROPPED in each.notes)
    return max(whole_from, default=by_start[0].start)


def _match_foreign_collectives(timeline: Timeline) -> Timeline:
    """Other profilers don't say which collectives meet, so only the evident is taken.

    That is a kernel which every rank ran equally often, each time while all the others did.
    """
    if len(timeline.ranks) < 2:
        return timeline
    tasks, meetings = timeline.tasks, list(timeline.meetings)
    rank, names = timeline.task_ranks(), Numbering[str]()
    name = timeline.by_label(lambda label: names[label.name])
    rows = np.flatnonzero(timeline.is_foreign() & (timeline.categories() == Category.COLLECTIVE))
    rows = rows[np.lexsort((tasks.start[rows], rank[rows], name[rows]))]
    meeting = tasks.meeting.copy()
    for same in np.split(rows, np.flatnonzero(np.diff(name[rows])) + 1):
        times = len(same) // len(timeline.ranks)
        if not times or not np.array_equal(rank[same], np.repeat(timeline.ranks, times)):
            continue
        by_rank = same.reshape(-1, times)
        if (tasks.start[by_rank].max(0) <= tasks.end[by_rank].min(0)).all():
            meeting[by_rank] = np.arange(len(meetings), len(meetings) + times)
            meetings += [f"matched {len(meetings) + count}" for count in range(times)]
    return attrs.evolve(timeline, tasks=attrs.evolve(tasks, meeting=meeting), meetings=meetings)
