"""Lays a timeline out for drawing: rows for slices that overlap, and curves."""

import heapq
from collections.abc import Iterator

import numpy as np

from millstream.tracing.model.columns import NO_TIME, Column
from millstream.tracing.model.timeline import Category, Timeline, TraceLane


def lanes_in_order(timeline: Timeline) -> Iterator[tuple[int, TraceLane, Column]]:
    """Each lane with its tasks' rows: the earliest first, and of two such the outer one."""
    tasks = timeline.tasks
    # A point comes before the slice that starts there, or it would seem to be inside it.
    length = np.where(tasks.start == tasks.end, 2**62, tasks.end - tasks.start)
    order = np.lexsort((-length, tasks.start, tasks.lane))
    bounds = np.searchsorted(tasks.lane[order], np.arange(len(timeline.lanes) + 1)).tolist()
    devices: dict[tuple[int, str], int] = {}
    for lane in timeline.lanes:
        devices.setdefault((lane.rank, lane.device), len(devices))

    def place(index: int) -> tuple[int, bool, int]:
        lane = timeline.lanes[index]
        return lane.rank, lane.kind == "other", devices[lane.rank, lane.device]

    for index in sorted(range(len(timeline.lanes)), key=place):
        yield index, timeline.lanes[index], order[bounds[index] : bounds[index + 1]]


def _disjoint(start: Column, end: Column) -> bool:
    return bool((start[1:] >= end[:-1]).all())


def stack(start: Column, end: Column) -> Column:
    """For each of a lane's slices, the first level on which it overlaps no other."""
    if _disjoint(start, end):
        return np.zeros(len(start), np.int32)
    levels = []
    free: list[int] = []
    taken: list[tuple[int, int]] = []
    for begins, ends in zip(start.tolist(), end.tolist(), strict=True):
        while taken and taken[0][0] <= begins:
            heapq.heappush(free, heapq.heappop(taken)[1])
        level = heapq.heappop(free) if free else len(taken)
        heapq.heappush(taken, (ends, level))
        levels.append(level)
    return np.array(levels, np.int32)


def nest(start: Column, end: Column) -> Column:
    """For each of a lane's slices, a level on which any two are disjoint or one holds the other."""
    levels = np.zeros(len(start), np.int32)
    if _disjoint(start, end):
        return levels
    enclosing: list[int] = []
    for index, (begins, ends) in enumerate(zip(start.tolist(), end.tolist(), strict=True)):
        while enclosing and enclosing[-1] <= begins:
            enclosing.pop()
        if enclosing and enclosing[-1] < ends:
            levels[index] = 1
        else:
            enclosing.append(ends)
    astride = levels == 1
    levels[astride] += stack(start[astride], end[astride])
    return levels


def queue_depth(timeline: Timeline, rows: Column, categories: Column) -> tuple[Column, Column]:
    """Times, and from each on how many of these tasks are submitted and unfinished."""
    tasks = timeline.tasks
    rows = rows[(tasks.submitted[rows] != NO_TIME) & (categories[rows] <= Category.COLLECTIVE)]
    own = tasks[rows]
    submits, ends = np.sort(own.submitted), np.sort(own.end[~own.unfinished()])
    times = np.sort(np.concatenate([submits, ends]), kind="stable")
    times = times[np.diff(times, append=2**62) > 0]
    return times, np.searchsorted(submits, times, "right") - np.searchsorted(ends, times, "right")


def thin(values: Column, limit: int) -> Column:
    """The indices of about `limit` points that keep a curve's peaks, troughs and ends."""
    count = len(values)
    if count <= limit:
        return np.arange(count)
    width = -(-2 * count // limit)
    groups = np.pad(values, (0, -count % width), "edge").reshape(-1, width)
    first = np.arange(0, count, width)
    return np.unique(np.r_[0, first + groups.argmax(1), first + groups.argmin(1), count - 1])
