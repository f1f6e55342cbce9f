"""Who submitted what: the parts of a program that each go on when their own awaits end."""

import numpy as np

from millstream.tracing.analysis.series import find_series, overlapping
from millstream.tracing.model.columns import NEVER, NO_INDEX, NO_TIME, Column, lookup, previous
from millstream.tracing.model.timeline import Timeline

_RIGHT_AFTER = 100_000  # In nanoseconds, from the close of one span to the opening of the next.


def step_hosts(timeline: Timeline) -> Column:
    """For each step, the number of its host. That is its rank, unless it is one of many requests.

    A request is a host to itself, which arrives when it did. One that opened right as another
    closed is taken to be that client's next, and shares its host.
    """
    rank, opened, closed = np.array([it[1:] for it in timeline.steps], np.int64).reshape(-1, 3).T
    closed = np.where((closed == NO_TIME) & (opened != NO_TIME), NEVER, closed)
    if not (opened < lookup(closed, previous(rank, opened), NO_TIME)).any():
        return rank
    _, series = find_series(timeline.steps)
    requests = np.flatnonzero(overlapping(series, opened, closed))
    host, by_close = rank.copy(), requests[np.argsort(closed[requests], kind="stable")]
    host[requests] = timeline.ranks[-1] + 1 + requests
    last_closed = closed[by_close].searchsorted(opened[requests], "right") - 1
    before = lookup(by_close, last_closed)
    follows = (before != requests) & (lookup(rank, before) == rank[requests])
    follows &= opened[requests] - lookup(closed, before, NO_TIME) < _RIGHT_AFTER
    order = np.flatnonzero(follows)[np.argsort(opened[requests[follows]], kind="stable")]
    order = order[np.sort(np.unique(before[order], return_index=True)[1])]
    for step, earlier in zip(requests[order].tolist(), before[order].tolist(), strict=True):
        host[step] = host[earlier]
    return host


def task_hosts(timeline: Timeline) -> Column:
    step = timeline.tasks.step
    return np.where(step == NO_INDEX, timeline.task_ranks(), lookup(step_hosts(timeline), step))
