"""Recovers from another profiler's trace when tasks were launched and what they waited for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from millstream.tracing.timeline import NO_TIME, Category, Column, Flows, Reason, Timeline

StreamKey: TypeAlias = tuple[str, str]
"""A pid and a stream's number."""


class StreamWait(NamedTuple):
    """PyTorch's record of `cudaStreamWaitEvent`. The host's calls are numbered in order."""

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
    """Fills in the `submitted`, `head`, `ready` and `reason` of the streams' tasks, in place."""
    tasks = timeline.tasks
    rows = np.flatnonzero(timeline.stream_tasks())
    rows = rows[np.lexsort((tasks.start[rows], tasks.lane[rows]))]
    lane, start = tasks.lane[rows], tasks.start[rows]

    calls = np.flatnonzero((timeline.categories() == Category.HOST) & (correlation != 0))
    if len(calls):
        calls = calls[np.argsort(correlation[calls], kind="stable")]
        call = calls[np.searchsorted(correlation[calls], correlation[rows]).clip(0, len(calls) - 1)]
        found = correlation[call] == correlation[rows]
        tasks.submitted[rows] = np.where(found, np.minimum(tasks.start[call], start), NO_TIME)

    is_first = np.diff(lane, prepend=-1) != 0
    free = np.where(is_first, timeline.start, np.roll(tasks.end[rows], 1))
    tasks.head[rows] = tasks.ready[rows] = np.maximum(free, tasks.submitted[rows]).clip(max=start)

    flows = _flows(rows, lane, correlation, waits, streams)
    released = np.minimum(tasks.end[flows.source], tasks.start[flows.target])
    np.maximum.at(tasks.ready, flows.target, released)
    tasks.reason[tasks.ready > tasks.head] = Reason.EVENT
    return attrs.evolve(timeline, flows=flows, linked=bool(waits) or int(is_first.sum()) <= 1)


def _flows(
    rows: Column,
    lane: Column,
    correlation: Column,
    waits: Sequence[StreamWait],
    streams: Mapping[StreamKey, int],
) -> Flows:
    """From the last task launched before each event to the first launched after the wait."""
    launched: dict[StreamKey, tuple[Column, Column]] = {}
    for key in {key for wait in waits for key in wait[:2]} & streams.keys():
        own = rows[lane == streams[key]]
        own = own[np.argsort(correlation[own], kind="stable")]
        launched[key] = own, correlation[own]

    found: dict[tuple[int, int, int], None] = {}
    for wait in waits:
        if wait.waiting != wait.awaited and wait.waiting in launched and wait.awaited in launched:
            sources, source_calls = launched[wait.awaited]
            targets, target_calls = launched[wait.waiting]
            before = source_calls.searchsorted(wait.recorded_by) - 1
            after = target_calls.searchsorted(wait.call)
            if before >= 0 and after < len(targets):
                found[sources[before], targets[after], Reason.EVENT] = None
    return Flows.from_rows(list(found))
