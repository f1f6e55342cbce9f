"""Recovers from another profiler's trace when tasks were launched and what they waited for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from millstream.tracing.model.columns import NO_INDEX, NO_TIME, Column, Mask, largest, lookup
from millstream.tracing.model.timeline import Category, Flows, Reason, Tasks, Timeline
from millstream.tracing.model.waits import stream_predecessors, with_waits

StreamKey: TypeAlias = tuple[str, str]
"""A pid and a stream's number."""

_LAUNCH_LATENCY = 3_000  # A task may start this late, in nanoseconds, without having waited.
_WAKE_LATENCY = 50_000  # A task starts this soon after the one that it waited for,
_WAKE_SHARE = 10  # or within this share of a long wait.
_CANDIDATES = 4  # How many of the tasks that ended last are considered.


class StreamWait(NamedTuple):
    """A record of `cudaStreamWaitEvent`. The host's calls are numbered in order."""

    waiting: StreamKey
    awaited: StreamKey
    call: int
    recorded_by: int


def with_launches_and_waits(
    timeline: Timeline,
    correlation: Column,
    waits: Sequence[StreamWait],
    streams: Mapping[StreamKey, int],
) -> Timeline:
    """Fills in the tasks' launches, the flows between them, and how long each waited for what."""
    rows = np.flatnonzero(timeline.stream_tasks())
    tasks = _with_launchers(timeline, rows, correlation)
    returned = _handed_over(tasks, rows, timeline.categories()[rows] == Category.COPY)
    recorded = _recorded_flows(rows, tasks.lane[rows], correlation, waits, streams)
    timeline = attrs.evolve(timeline, tasks=tasks, flows=recorded)

    one_stream = len(np.flatnonzero(np.bincount(tasks.lane[rows]))) <= 1
    has_launches = bool((returned != NO_TIME).any())
    if has_launches and not one_stream:
        flows = Flows.joined_from([recorded, _inferred_flows(timeline, rows, returned)])
        timeline = attrs.evolve(timeline, flows=flows)
    linked = one_stream or has_launches or len(recorded) > 0
    return attrs.evolve(with_waits(timeline, rows, returned), linked=linked)


def _with_launchers(timeline: Timeline, rows: Column, correlation: Column) -> Tasks:
    """All the kernels of a graph share the correlation of its one launch."""
    tasks = timeline.tasks
    calls = np.flatnonzero((timeline.categories() == Category.HOST) & (correlation != 0))
    calls = calls[np.lexsort((tasks.start[calls], correlation[calls]))]
    call = lookup(calls, np.searchsorted(correlation[calls], correlation[rows]))
    launcher = tasks.launcher.copy()
    launcher[rows] = np.where(correlation[call] == correlation[rows], call, NO_INDEX)
    submitted = np.minimum(lookup(tasks.start, launcher, NO_TIME), tasks.start)
    return attrs.evolve(tasks, launcher=launcher, submitted=submitted)


def _handed_over(tasks: Tasks, rows: Column, is_copy: Mask) -> Column:
    """When each launch call had done its part. One that outlasts its copy was waiting for that."""
    returned = lookup(tasks.end, tasks.launcher[rows], NO_TIME)
    blocks = is_copy & (returned >= tasks.end[rows])
    return np.where(blocks, tasks.submitted[rows], np.minimum(returned, tasks.start[rows]))


def _recorded_flows(
    rows: Column,
    lane: Column,
    correlation: Column,
    waits: Sequence[StreamWait],
    streams: Mapping[StreamKey, int],
) -> Flows:
    """From the last task launched before each event to the first launched after the wait.

    A wait that names no known stream, as PyTorch's -1 doesn't, is left to be inferred.
    """
    launched: dict[StreamKey, tuple[Column, Column]] = {}
    for key in {key for wait in waits for key in wait[:2]} & streams.keys():
        own = rows[lane == streams[key]]
        own = own[np.argsort(correlation[own], kind="stable")]
        launched[key] = own, correlation[own]

    found: dict[tuple[int, ...], None] = {}
    for wait in waits:
        if wait.waiting != wait.awaited and wait.waiting in launched and wait.awaited in launched:
            sources, source_calls = launched[wait.awaited]
            targets, target_calls = launched[wait.waiting]
            before = source_calls.searchsorted(wait.recorded_by) - 1
            after = target_calls.searchsorted(wait.call)
            if before >= 0 and after < len(targets):
                found[sources[before], targets[after], Reason.EVENT, False] = None
    return Flows.from_rows(list(found))


def _inferred_flows(timeline: Timeline, rows: Column, returned: Column) -> Flows:
    """The waits that only the timing shows.

    Take a task that was launched, had its stream to itself, and still didn't start. If it then
    starts right after the end of a task that was launched before it, it waited for that one.
    """
    tasks, flows = timeline.tasks, timeline.flows
    free = lookup(tasks.end, stream_predecessors(timeline, rows), NO_TIME)
    released = largest(len(tasks), flows.target, tasks.end[flows.source])[rows]
    could_start = np.maximum.reduce([returned, free, released])
    held = (returned != NO_TIME) & (tasks.start[rows] - _LAUNCH_LATENCY > could_start)
    target, could_start = rows[held], could_start[held]
    start = tasks.start[target]

    by_end = rows[np.argsort(tasks.end[rows], kind="stable")]
    ended = np.searchsorted(tasks.end[by_end], start, "right")
    source = np.full(len(target), NO_INDEX)
    for back in range(_CANDIDATES, 0, -1):  # The latest to end has the last word.
        other = by_end[(ended - back).clip(0)]
        end = tasks.end[other]
        fits = (could_start < end) & (end <= start)
        fits &= start - end <= np.maximum(_WAKE_LATENCY, (end - could_start) // _WAKE_SHARE)
        fits &= tasks.submitted[other] <= tasks.submitted[target]
        source = np.where(fits & (tasks.lane[other] != tasks.lane[target]), other, source)

    found = source != NO_INDEX
    count = int(found.sum())
    return Flows.of(
        count,
        source=source[found],
        target=target[found],
        reason=np.full(count, Reason.EVENT),
        inferred=np.ones(count),
    )
