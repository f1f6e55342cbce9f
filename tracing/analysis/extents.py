"""When each step began and ended."""

from typing import NamedTuple

import numpy as np

from millstream.tracing.analysis.series import runs_ahead
from millstream.tracing.model.columns import (
    NEVER,
    NO_INDEX,
    NO_TIME,
    Column,
    Mask,
    distinct,
    largest,
    lookup,
    previous,
    smallest,
    total,
)
from millstream.tracing.model.timeline import Category, SliceState, Timeline
from millstream.tracing.model.waits import stream_predecessors


class Extents(NamedTuple):
    """For each step. The times lie in the timeline's window."""

    start: Column
    end: Column
    # The part of that which sets the pace. If the host runs ahead, it is that of the main stream.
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
    opened, closed = np.array([each[2:] for each in timeline.steps], np.int64).T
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
    if (is_paced := is_foreign | runs_ahead(series, opened, closed, closed < done)).any():
        turn, main_done = _on_main_stream(timeline, rows[ran], step[ran], series)
        is_paced = is_foreign | runs_ahead(
            series, opened, closed, (closed < done) & (first_launch < turn)
        )
        paced_from = np.where(is_paced, np.maximum(opened, turn), opened)
        on_main = np.maximum(closed, main_done)
        paced_until = np.where(is_paced, on_main + _tails(series, paced_from, on_main, end), end)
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


def _tails(series: Column, began: Column, on_main: Column, end: Column) -> Column:
    """How long each step's other streams went on after its main one, while the next step waited.

    Nothing follows the last step, so that is given no more than the one before it.
    """
    earlier = previous(series, began)
    follows = np.flatnonzero(earlier != NO_INDEX)
    next_began = np.full(len(series), NEVER)
    next_began[earlier[follows]] = began[follows]
    tails: Column = (np.minimum(end, next_began) - on_main).clip(0)
    return np.where(next_began == NEVER, np.minimum(tails, lookup(tails, earlier, NEVER)), tails)


def _any_of_step(timeline: Timeline, which: Mask) -> Mask:
    """For each step, whether any of its slices is among these."""
    steps = timeline.tasks.step[which]
    found: Mask = np.bincount(steps[steps != NO_INDEX], minlength=len(timeline.steps)) > 0
    return found


def _on_main_stream(
    timeline: Timeline, rows: Column, step: Column, series: Column
) -> tuple[Column, Column]:
    """When each step's main stream got to the step, and when it was done.

    Of the streams that a step uses, that is the one on which its whole series works most.
    """
    tasks, count, own = timeline.tasks, len(timeline.steps), timeline.tasks[rows]
    examples, share = distinct(step, own.lane)  # A share is one step's work on one lane.
    kinds, kind = distinct(series[step], own.lane)
    work, owner = (
        total(len(kinds), kind, own.end - own.work_start())[kind[examples]],
        step[examples],
    )
    in_main_share = (work == largest(count, owner, work)[owner])[share]
    is_first = own.start == smallest(len(examples), share, own.start)[share]
    all_work = np.flatnonzero(timeline.stream_tasks())
    free = np.full(len(tasks), NO_TIME)
    free[all_work] = lookup(tasks.end, stream_predecessors(timeline, all_work), NO_TIME)
    chosen = in_main_share & is_first
    turn = smallest(count, step[chosen], free[rows[chosen]])
    done = largest(count, step[in_main_share], own.end[in_main_share])
    return np.where(turn == NEVER, NO_TIME, turn), done
