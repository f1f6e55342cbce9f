"""Works out when tasks came first in their streams and became ready, where that isn't recorded."""

import attrs
import numpy as np

from millstream.tracing.model.columns import NO_INDEX, Column, largest, lookup, previous
from millstream.tracing.model.timeline import Reason, Timeline


def stream_predecessors(timeline: Timeline, rows: Column) -> Column:
    """For each of these tasks, the row of the one before it on its lane. A queue has no order."""
    tasks = timeline.tasks
    in_queue = timeline.by_lane(lambda lane: lane.kind == "queue")[rows] == 1
    before = lookup(rows, previous(tasks.lane[rows], tasks.start[rows]))
    return np.where(in_queue, NO_INDEX, before)


def with_waits(timeline: Timeline, rows: Column, issued: Column) -> Timeline:
    """Fills in `head`, `ready` and `reason` for these rows, from their lanes' order and the flows.

    `issued` is when the host had handed each of them over.
    """
    tasks, flows = timeline.tasks, timeline.flows[timeline.flows.reason != Reason.PEERS]
    start = tasks.start[rows]
    free = lookup(tasks.end, stream_predecessors(timeline, rows), timeline.start)
    head = np.minimum(np.maximum(free, tasks.submitted[rows]), start)

    ended = tasks.end[flows.source]
    released = largest(len(tasks), flows.target, ended)
    decisive = flows[ended == released[flows.target]]
    why = np.full(len(tasks), Reason.UNKNOWN, np.int8)
    why[decisive.target] = decisive.reason

    # A task has one reason, so of a dependency and a slow launch call it gets the longer.
    released = released[rows].clip(head, start)
    ready = issued.clip(released, start)
    reason = np.where(ready - released > released - head, Reason.HOST, why[rows])
    reason[ready == head] = Reason.UNKNOWN

    def replaced(column: Column, values: Column) -> Column:
        column = column.copy()
        column[rows] = values
        return column

    tasks = attrs.evolve(
        tasks,
        head=replaced(tasks.head, head),
        ready=replaced(tasks.ready, ready),
        reason=replaced(tasks.reason, reason),
    )
    return attrs.evolve(timeline, tasks=tasks)
