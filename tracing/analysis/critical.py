"""The critical path: the chain of tasks that decided when the last one ended."""

import attrs
import numpy as np

from millstream.tracing.analysis.awaits import blocking_calls
from millstream.tracing.model.columns import NO_INDEX, Chronology, Column, Mask, lookup
from millstream.tracing.model.timeline import Reason, Timeline


@attrs.frozen(eq=False)
class Path:
    rows: Column  # From the first task to the last.
    work: Column  # What each added to the path's length.
    inferred: Mask  # Whether the link to each from the one before is only inferred.
    gaps: dict[Reason, int]  # The time between them.


def critical_path(timeline: Timeline) -> Path | None:
    """None if there are no tasks, or if the trace doesn't say what its streams waited for."""
    tasks = timeline.tasks
    ran = timeline.stream_tasks() & ~tasks.never_started() & timeline.in_window()
    if not timeline.linked or not ran.any():
        return None
    # From here on a task goes by its place in order of ending, so the later has the greater.
    rows = np.flatnonzero(ran)
    rows = rows[np.argsort(tasks.end[rows], kind="stable")]
    before, decisive, inferred = _predecessors(timeline, rows)

    places, steps = [], before.data
    place = len(rows) - 1
    while place != NO_INDEX:
        places.append(place)
        place = steps[place]
    chain = np.array(places[::-1])
    return _account(timeline, rows[chain], rows[decisive[chain]], inferred[chain])


def _predecessors(timeline: Timeline, rows: Column) -> tuple[Column, Column, Mask]:
    """What each task waited for last, whose wait that was, and whether that is inferred.

    The wait is the task's own, or its last peer's.
    """
    tasks, flows = timeline.tasks, timeline.flows
    places = np.arange(len(rows))
    lane, submitted, end = tasks.lane[rows], tasks.issued()[rows], tasks.end[rows]
    place_of = np.full(len(tasks), NO_INDEX)
    place_of[rows] = places

    # In a stream it is the task before. In a queue it is the one that made room.
    in_queue = timeline.by_lane(lambda lane: lane.kind == "queue")[rows] == 1
    limit = places.copy()
    limit[in_queue] = _ended_by(end, tasks.start[rows[in_queue]], places[in_queue])
    before = _last_in_group(lane, limit, slice(None))

    source, target = place_of[flows.source], place_of[flows.target]
    ordinary = (flows.reason != Reason.PEERS) & (source < target)
    in_lane = before.copy()
    np.maximum.at(before, target[ordinary], source[ordinary])
    inferred = np.zeros(len(rows), bool)
    inferred[target[ordinary & (flows.inferred == 1) & (before[target] == source)]] = True

    # If it was submitted after all that, the host was late, as a rule from awaiting a task.
    late = submitted > np.where(before == NO_INDEX, timeline.start, end[before])
    rank = timeline.task_ranks()[rows]
    last_to_end = _last_in_group(rank, _ended_by(end, submitted[late], places[late]), late)
    awaited = lookup(place_of, _just_awaited(timeline, rows[late]))
    is_known = (awaited >= before[late]) & (awaited != NO_INDEX) & (awaited < places[late])
    before[late] = np.where(is_known, awaited, last_to_end)
    inferred[late] = before[late] != in_lane[late]

    decisive = places
    peers = (flows.reason == Reason.PEERS) & (source != NO_INDEX) & (target != NO_INDEX)
    peers[peers] = before[source[peers]] < target[peers]
    decisive[target[peers]] = source[peers]
    return before[decisive].astype(np.int64), decisive, inferred[decisive]


def _just_awaited(timeline: Timeline, rows: Column) -> Column:
    """What the host waited for in its last blocking call before it launched each of these."""
    awaits, rank = blocking_calls(timeline), timeline.task_ranks()
    calls = Chronology(awaits.task, rank[awaits.task], awaits.until)
    return calls.latest(rank[rows], timeline.tasks.submitted[rows])


def _ended_by(end: Column, time: Column, place: Column) -> Column:
    """How many of the tasks before each place had ended by its time."""
    return np.minimum(np.searchsorted(end, time, "right"), place)


def _last_in_group(group: Column, limit: Column, asking: Mask | slice) -> Column:
    """For each task that asks, the last place below its limit that is in its own group."""
    origin = group.astype(np.int64) * len(group)
    keys = np.sort(origin + np.arange(len(group)))
    found = np.searchsorted(keys, origin[asking] + limit) - 1
    place = keys[found] - origin[asking]
    return np.where((found >= 0) & (place >= 0), place, NO_INDEX)


def _account(timeline: Timeline, rows: Column, decisive: Column, inferred: Mask) -> Path:
    tasks, window = timeline.tasks, (timeline.start, timeline.end)
    end = tasks.end[rows].clip(*window)
    released = np.r_[timeline.start, end[:-1]]
    working = tasks.work_start()[rows].clip(released, end)
    started = tasks.start[decisive].clip(released, working)
    submitted = tasks.issued()[decisive].clip(released, started)
    foreign = timeline.is_foreign()[decisive]
    gaps = {
        Reason.PEERS: working - started,
        Reason.WORKER: (started - submitted)[~foreign],
        Reason.UNKNOWN: (started - submitted)[foreign],
        Reason.HOST: submitted - released,
    }
    totals = {reason: int(gap.sum()) for reason, gap in gaps.items()}
    return Path(rows, end - working, inferred, totals)
