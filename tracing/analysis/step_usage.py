"""How each step spent its time."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from millstream.tracing.analysis.coverage import Coverage
from millstream.tracing.analysis.results import StepSummary
from millstream.tracing.model.columns import (
    NEVER,
    NO_INDEX,
    NO_TIME,
    Column,
    Mask,
    distinct,
    largest,
    lookup,
    smallest,
    total,
)
from millstream.tracing.model.timeline import Category, Reason, Tasks, Timeline
from millstream.tracing.model.waits import stream_predecessors


def summarise_steps(timeline: Timeline, computing: Coverage) -> Mapping[int, Sequence[StepSummary]]:
    """Each rank's steps in order. `computing` is when each device computed, for whichever step."""
    by_rank: dict[int, list[StepSummary]] = collections.defaultdict(list)
    if not timeline.steps:
        return by_rank
    count, window = len(timeline.steps), (timeline.start, timeline.end)
    rows = np.flatnonzero(timeline.work() & (timeline.tasks.step != NO_INDEX))
    own = timeline.tasks[rows]
    tasks = np.bincount(own.step[timeline.in_window()[rows]], minlength=count)
    busy = Coverage(count, *window).add(own.step, own.work_start(), own.end)
    start, end = _extents(timeline, rows, own, busy)
    idle = _idle(timeline, own, timeline.is_foreign()[rows], start, end)

    order = np.argsort(start, kind="stable")
    order = order[((end > start) | (tasks > 0))[order]]
    reasons: list[dict[str, float]] = [{} for _ in range(len(order))]
    for reason, time in idle.items():
        word, idled = reason.word, np.flatnonzero(time[order])
        for place, us in zip(idled.tolist(), (time[order[idled]] / 1000).tolist(), strict=True):
            reasons[place][word] = us

    # There may be tens of thousands of steps, so their fields are given as columns, in order.
    times = start, end - start, busy, *_overlap(timeline, rows, own, computing), sum(idle.values())
    begins, lasts, *parts = (np.stack(times)[:, order] / 1000).tolist()
    steps = [timeline.steps[index] for index in order.tolist()]
    columns = order.tolist(), [step.name for step in steps], begins, lasts, tasks[order].tolist()
    for step, summary in zip(steps, map(StepSummary, *columns, *parts, reasons), strict=True):
        by_rank[step.rank].append(summary)
    return by_rank


def _extents(timeline: Timeline, rows: Column, own: Tasks, busy: Column) -> tuple[Column, Column]:
    """When each step began and ended.

    A host may run many steps ahead, and the time that a step then spends in line is not its own.
    So it begins no earlier than the end of what came before it on the stream where it works most.
    """
    tasks, count = timeline.tasks, len(timeline.steps)
    opened, closed = np.array([step[2:] for step in timeline.steps], np.int64).T
    launched = np.where(own.submitted == NO_TIME, own.start, own.submitted)
    opened = np.where(opened == NO_TIME, smallest(count, own.step, launched), opened)
    end = np.maximum(closed, largest(count, own.step, own.end))

    # A share is one step's work on one lane.
    examples, share = distinct(own.step, own.lane)
    work, step = total(len(examples), share, own.end - own.work_start()), own.step[examples]
    in_main_share = (work == largest(count, step, work)[step])[share]
    is_first = own.start == smallest(len(examples), share, own.start)[share]
    all_work = np.flatnonzero(timeline.stream_tasks())
    free = np.full(len(tasks), NO_TIME)
    free[all_work] = lookup(tasks.end, stream_predecessors(timeline, all_work), NO_TIME)
    chosen = in_main_share & is_first
    turn = smallest(count, own.step[chosen], free[rows[chosen]])

    end = end.clip(timeline.start, timeline.end)
    start = np.maximum(opened, np.where(turn == NEVER, NO_TIME, turn))
    return np.minimum(start, end - busy).clip(timeline.start), end


def _overlap(
    timeline: Timeline, rows: Column, own: Tasks, computing: Coverage
) -> tuple[Column, Column, Column]:
    """Each step's compute, its communication, and how much of that no compute hid."""
    count, category = len(timeline.steps), timeline.categories()[rows]
    device = timeline.task_devices()[rows]
    examples, share = distinct(own.step, device)  # One step's work on one device.
    step = own.step[examples]

    def cover(which: Mask) -> tuple[Coverage, Column]:
        coverage = Coverage(len(examples), timeline.start, timeline.end)
        times = coverage.add(share[which], own.start[which], own.end[which])
        return coverage, total(count, step, times)

    _, compute = cover(category <= Category.FUNCTION)
    talking, communication = cover(category == Category.COLLECTIVE)
    talker, start, end = talking.intervals()
    hidden = total(count, step[talker], computing.within(device[examples][talker], start, end))
    return compute, communication, communication - hidden


def _idle(
    timeline: Timeline, own: Tasks, foreign: Mask, start: Column, end: Column
) -> dict[Reason, Column]:
    """The time in each step during which none of its work ran, by reason.

    Its tasks wait for one another, so where several reasons hold, the one nearest to work counts.
    """
    coverage = Coverage(len(start), timeline.start, timeline.end)

    def cover(which: Mask, since: Column, until: Column) -> Column:
        which = which & (since != NO_TIME) & (until > since)
        step = own.step[which]
        return coverage.add(step, since[which].clip(start[step]), until[which])

    every = np.ones(len(own), bool)
    ready = np.where(own.ready == NO_TIME, own.start, own.ready)
    busy = cover(every, own.work_start(), own.end)
    idle = {Reason.PEERS: cover(every, own.start, own.joined)}
    idle[Reason.WORKER] = cover(~foreign, ready, own.start)
    idle[Reason.UNKNOWN] = cover(foreign, ready, own.start)
    for reason in (Reason.DATA, Reason.EVENT, Reason.POOL):
        idle[reason] = cover(own.reason == reason, own.head, ready)
    idle[Reason.BACKLOG] = cover(
        every, own.submitted, np.where(own.head == NO_TIME, own.start, own.head)
    )
    idle[Reason.HOST] = end - start - busy - np.sum(list(idle.values()), axis=0)
    return idle
