"""How each step spent its time."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from millstream.tracing.analysis.coverage import Coverage
from millstream.tracing.analysis.division import Division, divide
from millstream.tracing.analysis.extents import Extents, step_extents
from millstream.tracing.analysis.results import SeriesSummary, StepSummary
from millstream.tracing.analysis.series import describe_series, find_series
from millstream.tracing.model.columns import Column, distinct
from millstream.tracing.model.steps import work_of_steps
from millstream.tracing.model.timeline import Reason, Timeline

_IN_LINE = Reason.WORKER, Reason.BACKLOG
_DEPENDENCIES = Reason.DATA, Reason.EVENT, Reason.POOL


class Steps(NamedTuple):
    """Those of one rank."""

    steps: list[StepSummary]  # In order of their start.
    series: list[SeriesSummary]  # The one that took most time comes first.


def summarise_steps(timeline: Timeline, computing: Coverage) -> Mapping[int, Steps]:
    """`computing` is when each device computed, for whichever step."""
    by_rank: dict[int, Steps] = collections.defaultdict(lambda: Steps([], []))
    if not timeline.steps:
        return by_rank
    rows, step = work_of_steps(timeline)
    names, series = find_series(timeline.steps)
    extents = step_extents(timeline, rows, step, series)
    start, end, paced_from, paced_until = extents[:4]
    whole = divide(timeline, rows, step, start, end, computing)
    causes = _causes(whole, extents)
    if (is_paced := paced_until - paced_from < end - start).any():
        own = is_paced[step]
        paced = divide(timeline, rows[own], step[own], paced_from, paced_until, computing)
        for cause, time in _causes(paced, extents).items():
            causes[cause] = np.where(is_paced, time, causes[cause])

    tasks = _count_tasks(timeline, rows, step)
    order = _in_order(extents, tasks)
    steps = [timeline.steps[index] for index in order.tolist()]
    # There may be tens of thousands of steps, so their fields are given as columns, in order.
    times = [start, end - start, paced_from, paced_until - paced_from, whole.busy]
    times += [whole.compute, whole.communication, whole.exposed, end - start - whole.busy]
    summaries = map(
        StepSummary,
        order.tolist(),
        [each.name for each in steps],
        tasks[order].tolist(),
        *(np.stack(times)[:, order] / 1000).tolist(),
        _as_mappings({reason.word: time for reason, time in whole.idle.items()}, order),
        _as_mappings(causes, order),
        extents.is_partial[order].tolist(),
    )

    # A profiler opens one more step as it stops. A request may well need no task, though.
    is_compared = ((tasks > 0) | ~extents.is_foreign)[order].tolist()
    alike: dict[tuple[int, int], list[StepSummary]] = collections.defaultdict(list)
    for each, summary, number, counts in zip(
        steps, summaries, series[order].tolist(), is_compared, strict=True
    ):
        by_rank[each.rank].steps.append(summary)
        if counts:
            alike[each.rank, number].append(summary)
    for (rank, number), members in sorted(
        alike.items(), key=lambda item: -sum(each.pace_us for each in item[1])
    ):
        if described := describe_series(names[number], members):
            by_rank[rank].series.append(described)
    return by_rank


def _in_order(extents: Extents, tasks: Column) -> Column:
    """The steps that have any time or task in the window."""
    order = np.lexsort((extents.paced_from, extents.start))
    return order[((extents.end > extents.start) | (tasks > 0))[order]]


def _count_tasks(timeline: Timeline, rows: Column, step: Column) -> Column:
    """A batch counts once, however many of a step's items are in it."""
    rows = timeline.batch_or_task(rows)
    counted = (timeline.work() & timeline.in_window())[rows]
    rows, step = rows[counted], step[counted]
    if timeline.tasks.batch.max(initial=-1) >= 0:
        step = step[distinct(rows, step)[0]]
    return np.bincount(step, minlength=len(timeline.steps))


def _causes(division: Division, extents: Extents) -> dict[str, Column]:
    """The same time, in the words of whoever asks why a step was slow."""
    idle, is_foreign = division.idle, extents.is_foreign
    communication = (division.exposed - idle[Reason.PEERS]).clip(0, division.busy)
    causes = {"work": division.busy - communication, "communication": communication}
    causes["queue"] = idle[Reason.WORKER] + idle[Reason.BACKLOG]
    causes |= {why.word: time for why, time in idle.items() if why not in _IN_LINE}
    # A request that waits for another's task stands in line too, and its host is never just idle.
    for reason in _DEPENDENCIES:
        causes["queue"] += idle[reason] * ~is_foreign
        causes[reason.word] = idle[reason] * is_foreign
    causes["host"] = idle[Reason.HOST] * is_foreign
    causes["unrecorded"] = idle[Reason.HOST] * extents.began_unrecorded
    causes["awaits"] = idle[Reason.HOST] - causes["host"] - causes["unrecorded"]
    return causes


def _as_mappings(columns: Mapping[str, Column], order: Column) -> list[dict[str, float]]:
    """For each of these steps, the microseconds that it has in the columns."""
    mappings: list[dict[str, float]] = [{} for _ in range(len(order))]
    for word, time in columns.items():
        some = np.flatnonzero(time[order])
        for place, us in zip(some.tolist(), (time[order[some]] / 1000).tolist(), strict=True):
            mappings[place][word] = us
    return mappings
