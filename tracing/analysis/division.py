"""Divides each step's time into its work and its reasons for waiting, with nothing left over.

Where several things hold at once, the one that decided the step's length counts. That is its work
on a worker, then a wait behind others' work, then a blocked loop. Whatever needs the loop in order
to get on, which is a batch's timer or an async function, comes only after those.
"""

from typing import NamedTuple

import numpy as np

from millstream.tracing.analysis.coverage import Coverage
from millstream.tracing.model.columns import (
    NO_INDEX,
    NO_TIME,
    Chronology,
    Column,
    Mask,
    distinct,
    lookup,
    pairs,
    total,
)
from millstream.tracing.model.timeline import Category, Reason, Timeline


class Division(NamedTuple):
    """For each step. `busy` and `idle` fill its time."""

    busy: Column
    idle: dict[Reason, Column]
    compute: Column
    communication: Column
    exposed: Column  # The communication that no compute hid, from whichever step.


def divide(
    timeline: Timeline, rows: Column, step: Column, start: Column, end: Column, computing: Coverage
) -> Division:
    """`rows` and `step` are as `work_of_steps` gives them. `computing` is when each device did."""
    own, count = timeline.tasks[rows], len(timeline.steps)
    coverage = Coverage(count, timeline.start, timeline.end)
    idle: dict[Reason, Column] = dict.fromkeys(Reason, np.zeros(count, np.int64))

    def cover(owner: Column, since: Column, until: Column) -> Column:
        some = (since != NO_TIME) & (until > since)
        owner = owner[some]
        return coverage.add(owner, since[some].clip(start[owner]), until[some].clip(max=end[owner]))

    foreign = timeline.is_foreign()[rows]
    ready = np.where(own.ready == NO_TIME, own.start, own.ready)
    head = np.where(own.head == NO_TIME, own.start, own.head)
    waits = [
        (Reason.WORKER, ~foreign, ready, own.start),
        (Reason.UNKNOWN, foreign, ready, own.start),
        *(
            (why, own.reason == why, head, ready)
            for why in (Reason.DATA, Reason.EVENT, Reason.POOL)
        ),
        (Reason.BACKLOG, own.submitted != NO_TIME, own.submitted, head),
    ]

    def cover_waits(limit: Column) -> None:
        for why, which, since, until in waits:
            until = np.minimum(until[which], limit[which])
            idle[why] = idle[why] + cover(step[which], since[which], until)

    is_async = timeline.by_label(lambda label: label.on_loop) == 1
    on_loop, (stalled, stalls) = is_async[rows], stalls_of_steps(timeline, start, end)
    busy = cover(step[~on_loop], own.work_start()[~on_loop], own.end[~on_loop])
    idle[Reason.PEERS] = cover(step, own.start, own.joined)
    if len(stalls) or on_loop.any():
        cover_waits(_lane_busy_until(timeline, rows, is_async))
    idle[Reason.LOOP_BLOCKED] = cover(
        stalled, timeline.tasks.start[stalls], timeline.tasks.end[stalls]
    )
    filling = own.reason == Reason.BATCH
    idle[Reason.BATCH] = cover(step[filling], head[filling], ready[filling])
    on_the_loop = cover(step[on_loop], own.start[on_loop], own.end[on_loop])
    busy += on_the_loop
    cover_waits(own.start)
    idle[Reason.HOST] = end - start - busy - np.sum(list(idle.values()), axis=0)

    rows, step = rows[~on_loop], step[~on_loop]
    compute, communication, exposed = _overlap(
        timeline, rows, step, (start[step], end[step]), computing
    )
    return Division(busy, idle, compute + on_the_loop, communication, exposed)


def stalls_of_steps(timeline: Timeline, start: Column, end: Column) -> tuple[Column, Column]:
    """Pairs of a step, and the row of a stall of its own loop during it."""
    tasks, stalls = timeline.tasks, timeline.rows_of(Category.STALL)
    if not len(stalls):
        return stalls, stalls
    host, spans = timeline.task_devices(), timeline.rows_of(Category.SPAN)
    spans = spans[tasks.step[spans] != NO_INDEX]
    # A step's own span opens before those inside it, which may be on other threads.
    spans = spans[np.argsort(tasks.start[spans], kind="stable")]
    steps, first = np.unique(tasks.step[spans], return_index=True)
    loop = host[spans[first]]
    stalls = stalls[np.lexsort((tasks.start[stalls], host[stalls]))]
    offset = host[stalls].searchsorted(loop)
    over = Chronology(stalls, host[stalls], tasks.end[stalls]).count(loop, start[steps])
    begun = Chronology(stalls, host[stalls], tasks.start[stalls]).count(loop, end[steps] - 1)
    index, place = pairs(offset + over, offset + begun)
    return steps[index], stalls[place]


def _lane_busy_until(timeline: Timeline, rows: Column, is_async: Mask) -> Column:
    """For each of these, when its stream or queue last ended something on a worker before it."""
    tasks = timeline.tasks
    ran = np.flatnonzero(timeline.stream_tasks() & ~is_async & ~tasks.never_started())
    ends = Chronology(ran, tasks.lane[ran], tasks.end[ran])
    last = ends.latest(tasks.lane[timeline.batch_or_task(rows)], tasks.start[rows])
    return lookup(tasks.end, last, NO_TIME)


def _overlap(
    timeline: Timeline,
    rows: Column,
    step: Column,
    bounds: tuple[Column, Column],
    computing: Coverage,
) -> tuple[Column, Column, Column]:
    """Each step's compute, its communication, and how much of that no compute hid."""
    count, category = len(timeline.steps), timeline.categories()[rows]
    start, end = timeline.tasks.start[rows].clip(*bounds), timeline.tasks.end[rows].clip(*bounds)
    device = timeline.task_devices()[timeline.batch_or_task(rows)]
    examples, share = distinct(step, device)  # One step's work on one device.
    owner = step[examples]

    def cover(which: Mask) -> tuple[Coverage, Column]:
        coverage = Coverage(len(examples), timeline.start, timeline.end)
        return coverage, total(count, owner, coverage.add(share[which], start[which], end[which]))

    _, compute = cover((category <= Category.FUNCTION) | (category == Category.ITEM))
    talking, communication = cover(category == Category.COLLECTIVE)
    talker, *talks = talking.intervals()
    hidden = total(count, owner[talker], computing.within(device[examples][talker], *talks))
    return compute, communication, communication - hidden
