"""What can be said of a recording that has dropped its older tasks."""

import attrs
import numpy as np

from millstream.tracing.model.columns import NO_INDEX, NO_TIME, largest, lookup, total
from millstream.tracing.model.timeline import Timeline

DROPPED = "Older tasks were dropped, so the figures begin where the trace is whole on every rank."


def whole_stretch(timeline: Timeline, lost_tasks: bool, since: int) -> Timeline:
    """The timeline with its window, and its steps, narrowed to what is whole on every rank.

    Tasks are dropped in the order of submission, and a host may submit far ahead. So dropped
    tasks may have run well into the time of those that are kept, where they would look like idling.
    Spans and items are whole from `since`.
    """
    if lost_tasks and timeline.work().any():
        start = min(_whole_from(timeline), timeline.end)
        timeline = _without_partial_steps(timeline, start)
        since = max(since, start)
    return attrs.evolve(timeline, start=since).noting(DROPPED)


def _whole_from(timeline: Timeline) -> int:
    tasks, flows = timeline.tasks, timeline.flows
    ran = np.flatnonzero(timeline.work() & ~tasks.never_started())
    is_straggler = tasks.submitted[ran] < timeline.start
    stragglers, ran = tasks[ran[is_straggler]], ran[~is_straggler]
    ran = ran[np.argsort(tasks.start[ran], kind="stable")]
    first_of_rank = ran[np.unique(timeline.task_ranks()[ran], return_index=True)[1]]
    first = ran[np.unique(tasks.lane[ran], return_index=True)[1]]
    held_until = largest(len(timeline.lanes), stragglers.lane, stragglers.end)[tasks.lane]

    # A stream was still working through dropped tasks if its first one waited for no known task.
    # A short wait of a task that came much later is only a worker waking up.
    explained = largest(len(tasks), flows.target, tasks.end[flows.source])
    explained = np.maximum.reduce([explained, tasks.submitted, held_until])
    waited, age = tasks.start[first] - explained[first], tasks.submitted[first] - timeline.start
    first_of_rank = first_of_rank[held_until[first_of_rank] == NO_TIME]
    return int(tasks.start[np.r_[first_of_rank, first[waited > age]]].max(initial=timeline.start))


def _without_partial_steps(timeline: Timeline, start: int) -> Timeline:
    """Each rank's oldest step may have lost tasks. It goes, with what other ranks did by then."""
    tasks, count = timeline.tasks, len(timeline.steps)
    work = np.flatnonzero(timeline.work() & (tasks.submitted >= timeline.start))
    oldest = tasks.step[work[np.unique(timeline.task_ranks()[work], return_index=True)[1]]]
    own = tasks[work[tasks.step[work] != NO_INDEX]]
    cut = own.end[np.isin(own.step, oldest)].max(initial=start)

    # Ranks don't end a step at quite the same time, so a step goes by where most of its work is.
    length = own.end - own.start + 1
    after_cut = total(count, own.step, np.where(own.end > cut, length, -length)) > 0
    _, opened, closed = timeline.step_columns()
    stays = after_cut & ((opened == NO_TIME) | (opened >= timeline.start))
    # A span that is open in the window stays, though it may be partial: the slowest often is.
    stays |= (opened != NO_TIME) & ((closed == NO_TIME) | (closed >= start))
    if not stays.any():
        return timeline
    step = lookup(np.where(stays, np.arange(count), NO_INDEX), tasks.step)
    return attrs.evolve(timeline, tasks=attrs.evolve(tasks, step=step))
