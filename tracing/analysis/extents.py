"""When each step began and ended."""

from typing import NamedTuple

import numpy as np

from millstream.tracing.analysis.series import mostly, overlapping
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
from millstream.tracing.model.timeline import Category, SliceState, Timeline
from millstream.tracing.model.waits import stream_predecessors


class Extents(NamedTuple):
    """For each step. The times lie in the timeline's window."""

    start: Column
    end: Column
    # The part of that which sets the pace. In a loop that runs ahead, that of its last stream.
    paced_from: Column
    paced_until: Column
    is_partial: Mask  # It is not over, or the window cuts it.
    is_foreign: Mask
    began_unrecorded: Mask  # It may have tasks that the trace lacks.


def step_extents(timeline: Timeline, rows: Column, step: Column, series: Column) -> Extents:
    """`rows` and `step` are as `work_of_steps` gives them."""
    tasks, count, own = timeline.tasks, len(timeline.steps), timeline.tasks[rows]
    is_foreign = _any_of_step(timeline, timeline.is_foreign())
    launched = np.where(own.submitted == NO_TIME, own.start, own.submitted)
    _, opened, closed = timeline.step_columns()
    first_launch = smallest(count, step, launched)
    opened = np.where(opened == NO_TIME, first_launch, opened)

    # A task that was dropped is drawn where its turn came, but nobody waited for that.
    ran = ~own.never_started() | own.unfinished()
    done = largest(count, step[ran], own.end[ran])
    is_span = timeline.categories() == Category.SPAN
    is_open = _any_of_step(timeline, is_span & (tasks.state == SliceState.RUNNING))
    is_open &= closed == NO_TIME  # Otherwise it is only a span inside it that is open.
    closed = np.where(closed == NO_TIME, largest(count, step, launched), closed)
    closed[is_open] = timeline.end
    end = np.maximum(closed, done)

    paced_from, paced_until = opened, end
    is_paced = is_foreign | mostly(series, closed < done) & ~overlapping(series, opened, closed)
    if is_paced.any():
        in_order = ran & (timeline.by_lane(lambda lane: lane.kind != "queue")[rows] == 1)
        turn, last_done = _on_last_stream(timeline, rows[in_order], step[in_order], series)
        is_paced &= is_foreign | mostly(series, first_launch < turn)
        paced_from = np.where(is_paced, np.maximum(opened, turn), opened)
        paced_until = np.where(is_paced, np.maximum(closed, last_done), end)
    first_work = smallest(count, step[ran], own.start[ran])
    start = np.minimum(np.where(is_foreign, paced_from, opened), first_work)

    window = timeline.start, timeline.end
    spans = tasks[is_span & (tasks.step != NO_INDEX)]  # Their slices begin with the recording.
    first_seen = smallest(count, spans.step, spans.start)
    began_unrecorded = (opened < first_seen) & (first_seen != NEVER)
    is_partial = is_open | began_unrecorded | (np.bincount(step, own.unfinished(), count) > 0)
    is_partial |= (paced_from < timeline.start) | (paced_until > timeline.end)
    end = end.clip(*window)
    start = start.clip(timeline.start, end)
    paced_from = paced_from.clip(start, end)
    paced_until = paced_until.clip(paced_from, end)
    return Extents(start, end, paced_from, paced_until, is_partial, is_foreign, began_unrecorded)


def _any_of_step(timeline: Timeline, which: Mask) -> Mask:
    """For each step, whether any of its slices is among these."""
    steps = timeline.tasks.step[which]
    found: Mask = np.bincount(steps[steps != NO_INDEX], minlength=len(timeline.steps)) > 0
    return found


def _on_last_stream(
    timeline: Timeline, rows: Column, step: Column, series: Column
) -> tuple[Column, Column]:
    """When each step's last stream was done with what came before the step, and with the step.

    Of the streams that a step uses, that is the one on which most steps of its series end.
    """
    tasks, count, own = timeline.tasks, len(timeline.steps), timeline.tasks[rows]
    kinds, kind = distinct(series[step], own.lane)  # One series' work on one lane.
    endings = np.bincount(kind, own.end == largest(count, step, own.end)[step], len(kinds))
    work = total(len(kinds), kind, own.end - own.work_start())
    standing = np.lexsort((work, endings)).argsort()[kind]
    is_last = standing == largest(count, step, standing)[step]
    done = largest(count, step[is_last], own.end[is_last])

    all_work = np.flatnonzero(timeline.stream_tasks())
    free = np.full(len(tasks), NO_TIME)
    free[all_work] = lookup(tasks.end, stream_predecessors(timeline, all_work), NO_TIME)
    turn = smallest(count, step[is_last], free[rows[is_last]])
    return np.where(turn == NEVER, NO_TIME, turn), done
