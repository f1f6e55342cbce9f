"""Runs a timeline's tasks again on paper, with other lengths.

The run becomes a graph of moments: each task's start, each collective's last arrival, and each time
that the host went on after awaiting a task. A moment comes as soon as all that it follows allow.
Whatever delay the recording shows beyond that is kept, so the same lengths give the same run.
"""

from typing import NamedTuple

import attrs
import numpy as np

from millstream.tracing.analysis.awaits import all_awaits
from millstream.tracing.analysis.hosts import task_hosts
from millstream.tracing.model.columns import (
    NEVER,
    NO_INDEX,
    NO_TIME,
    Chronology,
    Column,
    Table,
    distinct,
    holding,
    largest,
    lookup,
    previous,
    smallest,
)
from millstream.tracing.model.timeline import Reason, Tasks, Timeline
from millstream.tracing.model.waits import stream_predecessors

_HANDOVER = 10  # A freed worker starts on a task in under this share of the time that it waited.


class HostClock(NamedTuple):
    """How much later than recorded the hosts are, which changes with each task that they await."""

    resumes: Chronology  # Its items index these columns, which are in order of host and time.
    host: Column
    recorded: Column
    predicted: Column

    def moved(self, host: Column, time: Column) -> Column:
        last = self.resumes.latest(host, time)
        shift = lookup(self.predicted - self.recorded, last, 0)
        # What other threads did during a wait is squeezed into as much of it as is left.
        following = np.where(last == NO_INDEX, np.searchsorted(self.host, host), last + 1)
        is_own = lookup(self.host, following) == host
        limit = np.where(is_own, lookup(self.predicted, following), NEVER)
        return np.where(time == NO_TIME, NO_TIME, np.minimum(time + shift, limit))


class NewTimes(NamedTuple):
    """New times, for each row that was given."""

    start: Column
    work_start: Column
    end: Column
    clock: HostClock


@attrs.frozen(eq=False)
class _Edges(Table):
    """The moment `target` follows something that comes `offset` after the moment `source`."""

    source: Column = attrs.field(metadata=holding(np.int64))
    offset: Column = attrs.field(metadata=holding(np.int64))
    target: Column = attrs.field(metadata=holding(np.int64))
    recorded: Column = attrs.field(metadata=holding(np.int64))  # When that came in the recording.


def reschedule(timeline: Timeline, rows: Column, lengths: Column) -> NewTimes:
    """`rows` are all the work, and `lengths` how long each now works."""
    own, host = timeline.tasks[rows], task_hosts(timeline)
    place = np.full(len(timeline.tasks) + 1, NO_INDEX)  # The last is that of NO_INDEX.
    place[rows] = every = np.arange(len(rows))
    awaits = all_awaits(timeline)
    awaits = awaits[np.lexsort((awaits.until, awaits.host))]
    awaited = place[awaits.task]
    parts, meeting, gathered = _meetings(own)

    # The moments are numbered: starts, meetings, resumptions, and last the trace's beginning.
    first_meeting, first_resume = len(rows), len(rows) + len(gathered)
    resume = first_resume + np.arange(len(awaits))
    beginning = first_resume + len(awaits)
    recorded = np.r_[own.start, gathered, awaits.until, 0]

    # A task's work begins a fixed time after its anchor: its start, or its collective's meeting.
    anchor = every.copy()
    waits = own.end[parts] >= gathered[meeting]
    anchor[parts[waits]] = first_meeting + meeting[waits]
    lead = np.maximum(own.work_start(), recorded[anchor]) - recorded[anchor]
    waited = recorded[anchor] + lead - own.work_start()  # Another profiler counts this as work.
    old_lengths = own.end - own.work_start()
    lengths = np.where(waited > 0, lengths * (1 - waited / old_lengths.clip(1)), lengths)
    tail = lead + np.rint(lengths).astype(np.int64)

    def after_end(source: Column, target: Column) -> _Edges:
        source, target = source[source != NO_INDEX], target[source != NO_INDEX]
        return _Edges(anchor[source], tail[source], target, own.end[source])

    def after_host(source: Column, time: Column, target: Column) -> _Edges:
        source = lookup(resume, source, beginning)
        return _Edges(source, time - recorded[source], target, time)

    resumes = Chronology(np.arange(len(awaits)), awaits.host, awaits.until)
    flows = timeline.flows[timeline.flows.reason != Reason.PEERS]
    flows = flows[place[flows.target] != NO_INDEX]
    # A batch is submitted for its items, whenever their hosts get that far.
    launched = np.flatnonzero((own.submitted != NO_TIME) & ~np.isin(rows, timeline.tasks.batch))
    issued = np.maximum(own.issued(), own.submitted)[launched]
    is_item = place[timeline.tasks.batch] != NO_INDEX
    items = timeline.tasks[is_item]
    edges = [
        after_host(resumes.latest(host[is_item], items.submitted), items.ready, place[items.batch]),
        after_end(place[stream_predecessors(timeline, rows)], every),
        after_end(place[flows.source], place[flows.target]),
        after_end(_made_room(timeline, rows, own), every),
        after_end(awaited, resume),
        after_host(resumes.latest(host[rows[launched]], issued), issued, launched),
        after_host(previous(awaits.host, awaits.until), awaits.since, resume),
        _Edges(parts, np.zeros_like(parts), first_meeting + meeting, own.start[parts]),
    ]

    # Of moments at one time, those of earlier rows go first, and a resumption before its submits.
    last_part = largest(len(gathered), meeting, parts)
    turn = np.r_[2 * every, 2 * last_part + 1, 2 * awaited + 1, NO_INDEX]
    order = np.lexsort((turn, np.r_[recorded[:-1], NO_TIME]))
    time = _earliest(recorded, order, _Edges.joined_from(edges))
    clock = HostClock(resumes, awaits.host, awaits.until, time[resume])
    return NewTimes(time[: len(rows)], time[anchor] + lead, time[anchor] + tail, clock)


def _meetings(own: Tasks) -> tuple[Column, Column, Column]:
    """The parts of collectives, each one's meeting, and when each meeting's last part came."""
    parts = np.flatnonzero((own.meeting != NO_INDEX) & ~own.never_started())
    examples, meeting = distinct(own.meeting[parts])
    return parts, meeting, largest(len(examples), meeting, own.start[parts])


def _made_room(timeline: Timeline, rows: Column, own: Tasks) -> Column:
    """For our own tasks, the one whose end freed a worker or a place in their queue, if any did."""
    found = np.full(len(rows), NO_INDEX)
    in_queue = timeline.by_lane(lambda lane: lane.kind == "queue")[rows] == 1
    waits = (own.ready != NO_TIME) & ~timeline.is_foreign()[rows]
    if not waits.any():
        return found
    for asking, group in (waits, timeline.task_devices()[rows]), (waits & in_queue, own.lane):
        late = np.flatnonzero(asking)
        other = Chronology(np.arange(len(rows)), group, own.end).latest(
            group[late], own.start[late]
        )
        end, ready = lookup(own.end, other, NO_TIME), own.ready[late]
        freed = (end - ready) // _HANDOVER > own.start[late] - end
        # Flows don't show what a task of a queue needs from another of the same queue.
        freed |= in_queue[late] & (end == ready) & (own.lane[other] == own.lane[late])
        found[late[freed]] = other[freed]
    return found


def _earliest(recorded: Column, order: Column, edges: _Edges) -> Column:
    """Each moment's new time. One that follows nothing keeps its recorded time."""
    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    edges = edges[position[edges.source] < position[edges.target]]

    # A moment lagged behind the last thing that it followed, and is taken to lag so behind any.
    slack = recorded[edges.target] - edges.recorded
    lag = smallest(len(recorded), edges.target, slack)
    delay = edges.offset + np.minimum(slack, lag.clip(0)[edges.target])
    time = np.where(lag == NEVER, recorded, NO_TIME)
    # What follows a moment that stays where it is needs no loop, and that is often half the edges.
    fixed = (lag == NEVER)[edges.source]
    np.maximum.at(time, edges.target[fixed], (recorded[edges.source] + delay)[fixed])

    rest = np.flatnonzero(~fixed)
    rest = rest[np.argsort(position[edges.target[rest]], kind="stable")]
    columns = position[edges.source[rest]], position[edges.target[rest]], delay[rest]
    times = time[order].tolist()
    for source, target, after in zip(*(column.data for column in columns), strict=True):
        if (reached := times[source] + after) > times[target]:
            times[target] = reached
    return np.array(times, np.int64)[position]
