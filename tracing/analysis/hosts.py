"""Who submitted what: the parts of a program that each go on when their own awaits end."""

import numpy as np

from millstream.tracing.analysis.series import find_series, mostly, overlapping
from millstream.tracing.model.columns import (
    NEVER,
    NO_INDEX,
    NO_TIME,
    Chronology,
    Column,
    lookup,
    previous,
)
from millstream.tracing.model.timeline import Timeline

_RIGHT_AFTER = 100_000  # In nanoseconds, from the close of one span to the opening of the next.


def step_hosts(timeline: Timeline) -> Column:
    """For each step, the number of its host. That is its rank, unless the rank serves requests.

    A request is a host to itself, which arrives when it did. But where most of a series open right
    as another closes, each is taken to be that client's next, and shares its host.
    """
    rank, opened, closed = timeline.step_columns()
    closed = np.where((closed == NO_TIME) & (opened != NO_TIME), NEVER, closed)
    if not (opened < lookup(closed, previous(rank, opened), NO_TIME)).any():
        return rank
    _, series = find_series(timeline.steps)
    is_request = np.isin(rank, rank[overlapping(series, opened, closed)]) & (opened != NO_TIME)
    every = np.arange(len(rank))
    host = np.where(is_request, timeline.ranks[-1] + 1 + every, rank)
    before = Chronology(every, series, closed).latest(series, opened)
    follows = (before != every) & (opened - lookup(closed, before, NO_TIME) < _RIGHT_AFTER)
    steps = np.flatnonzero(is_request & follows & mostly(series, follows))
    steps = steps[np.argsort(opened[steps], kind="stable")]
    steps = steps[np.sort(np.unique(before[steps], return_index=True)[1])]  # One follows each.
    for step, earlier in zip(steps.tolist(), before[steps].tolist(), strict=True):
        host[step] = host[earlier]
    return host


def task_hosts(timeline: Timeline) -> Column:
    step = timeline.tasks.step
    return np.where(step == NO_INDEX, timeline.task_ranks(), lookup(step_hosts(timeline), step))
