"""Turns the runtime's live records into a timeline."""

import collections
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

import attrs
import numpy as np

from millstream.tracing.launcher import launcher_rank
from millstream.tracing.model.columns import NO_TIME
from millstream.tracing.model.peers import with_peer_flows
from millstream.tracing.model.ring import whole_stretch
from millstream.tracing.model.timeline import Flows, Memory, Samples, Tasks, Timeline, TraceLane
from millstream.tracing.record import records
from millstream.tracing.record.entries import Entries
from millstream.tracing.record.host import HostSlices
from millstream.tracing.record.records import Log
from millstream.tracing.record.spans import Item, Span
from millstream.tracing.record.stalls import holds
from millstream.tracing.record.task_rows import NOT_YET, TaskRows

Entry = TypeVar("Entry")


def capture(log: Log) -> Timeline:
    """The log as it stands."""
    logged, whole_from = _kept_tasks(log)
    lost_tasks = whole_from is not None
    open_spans = log.open_spans.copy()  # First, or one that closes meanwhile would be missed.
    closed_spans, lost_spans = _kept(log.spans)
    spans = sorted(dict.fromkeys([*closed_spans, *open_spans]), key=lambda span: span.opened)
    items, lost_items = _kept(log.items)
    samples, awaits, crashes = list(log.memory), list(log.awaits), list(log.crashes)
    stalls = [*(records.present_stalls() if log.closed is None else ()), *list(log.stalls)]

    origins = dict.fromkeys([each.track.origin for each in logged] + [each[0] for each in samples])
    named: list[records.Origin | Span | Item | records.Crash] = [*origins, *spans, *items, *crashes]
    ranks = {each.rank for each in named if each.rank is not None}
    if len(ranks) > 1:
        ranks.update(range(max(ranks)))  # A rank may have done nothing at all.
    own_rank = min(ranks, default=launcher_rank())
    devices = _name_devices(origins, own_rank or 0)

    clock = _Clock(log, logged, spans)
    entries = Entries(own_rank or 0, clock.times)
    rows = TaskRows(entries, lost_tasks)
    for record in logged:
        rows.add(record)
    tasks = Tasks.from_rows(rows.rows)
    stalls = [
        stall
        for stall in stalls
        if clock.shows(stall.until)
        and clock.clipped(stall.since) <= max(stall.since, stall.until - records.BLOCKED)
    ]

    times = [
        *(clock.clipped(when) for span in spans for when in clock.times(span)),
        *(when for item in items for when in (item.added, item.ended or NO_TIME)),
        *(clock.clipped(when) for stall in stalls for when in (stall.since, stall.until)),
        *(crash.time for crash in crashes if clock.shows(crash.time)),
        *(sample[1] for sample in samples),
    ]
    has_open_span = any(clock.is_open(span) for span in spans)
    start, end = clock.window(tasks, times, has_open_span)
    if whole_from is not None:
        start = min(whole_from, end)
        samples = [sample for sample in samples if sample[1] >= start]
    timeline = Timeline(
        lanes=[
            TraceLane(*devices[track.origin], track.name, "queue" if track.concurrent else "stream")
            for track in rows.streams
        ],
        labels=list(rows.labels),
        meetings=list(rows.meetings),
        tasks=_ending_by(tasks, end),
        flows=Flows.from_rows(rows.flows),
        memory=_memory_curves(samples, devices),
        ranks=sorted(ranks) or [own_rank or 0],
        ranked=own_rank is not None,
        start=start,
        end=end,
        epoch=time.time_ns() - time.perf_counter_ns(),
    )

    host = HostSlices(timeline, entries, rows.batches)
    host.add_awaits(awaits, devices)
    host.add_items(dict.fromkeys(itertools.chain(*(each.items for each in rows.batches), items)))
    for span in spans:
        entries.include(span)
    host.add_spans()
    host.add_stalls(list(holds(stalls)))
    host.add_crashes(crashes)
    timeline = host.timeline()
    if lost_tasks or lost_spans or lost_items:
        oldest = [clock.times(closed_spans[0])[1]] if lost_spans else []
        oldest += [items[0].added] if lost_items else []
        timeline = whole_stretch(timeline, lost_tasks, max([start, *oldest]))
    timeline = timeline.shifted(
        -tasks.submitted[tasks.submitted != NO_TIME].min(initial=start).item()
    )
    return with_peer_flows(timeline.select(np.ones(len(timeline.tasks), bool)))


def _kept_tasks(log: Log) -> tuple[list[records.Record], int | None]:
    """The tasks to show and, if any were dropped, the time from which none was.

    An older task that runs on for long after that is likely why others are slow, so it stays.
    """
    older, entries = list(log.stragglers), list(log.tasks)
    if len(entries) != log.tasks.maxlen:
        return entries, None
    older, latest = [*older, entries[0]], entries[1:]
    since, present = latest[0].submitted or 0, latest[-1].submitted or 0
    stragglers = [
        task
        for task in {each.id: each for each in older}.values()
        if task.started is not None
        and task.label.category not in ("marker", "annotation")
        and (task.ended or present) > max(since, task.started + records.BLOCKED)
    ][: len(latest) // 2]
    latest = latest[len(stragglers) :]
    return [*stragglers, *latest], latest[0].submitted or 0


def _kept(ring: collections.deque[Entry]) -> tuple[list[Entry], bool]:
    """Its entries, and whether it has dropped any: it has room for one more than it shows."""
    entries = list(ring)  # Copying is atomic, whereas iterating fails if another thread appends.
    return (entries[1:], True) if len(entries) == ring.maxlen else (entries, False)


class _Clock:
    """The clock of a recording. A simulated device has its own, and real times then say nothing."""

    def __init__(self, log: Log, logged: Sequence[records.Record], spans: Sequence[Span]) -> None:
        self._log = log
        latest = logged[-1].submitted if logged else None
        if latest is None:
            self._is_real = all(span.clock is None for span in spans)
        else:
            self._is_real = self._is_real_time(latest)

    def clipped(self, when: int) -> int:
        """The time, or the recording's beginning if that is later."""
        return max(when, self._log.opened) if self._is_real and when != NO_TIME else when

    def shows(self, when: int) -> bool:
        """Whether a time from during the recording is on this clock."""
        return self._is_real == self._is_real_time(when)

    def times(self, span: Span) -> tuple[int, int]:
        """When it was opened and closed. After the recording, its work is unknown: it is open."""
        if self._is_real != (span.clock is None):
            return NO_TIME, NO_TIME
        closed, stopped = span.closed, self._log.closed
        is_open = closed is None or (self._is_real and stopped is not None and stopped < closed)
        return span.opened, NO_TIME if closed is None or is_open else closed

    def is_open(self, span: Span) -> bool:
        opened, closed = self.times(span)
        return opened != NO_TIME == closed

    def window(self, tasks: Tasks, others: Sequence[int], has_open_span: bool) -> tuple[int, int]:
        times = np.concatenate(
            [tasks.submitted, tasks.start, tasks.end, np.array(others, np.int64)]
        )
        times = times[(times != NO_TIME) & (times != NOT_YET)]
        now = time.perf_counter_ns()
        first, last = (int(times.min()), int(times.max())) if len(times) else (now, now)
        # On a simulated clock, the present is the last time seen.
        if self._is_real and (tasks.end == NOT_YET).any():
            return first, now
        if self._is_real and has_open_span:
            return first, max(last, self._log.closed or now)
        return first, last

    def _is_real_time(self, when: int) -> bool:
        return self._log.opened <= when <= time.perf_counter_ns()


def _ending_by(tasks: Tasks, end: int) -> Tasks:
    """What has yet to happen is drawn at the end of the trace."""
    return attrs.evolve(
        tasks,
        head=np.where(tasks.head == NOT_YET, NO_TIME, tasks.head),
        ready=np.where(tasks.ready == NOT_YET, NO_TIME, tasks.ready),
        start=np.minimum(tasks.start, end),
        joined=np.minimum(tasks.joined, end),
        end=np.minimum(tasks.end, end),
    )


def _name_devices(
    origins: Iterable[records.Origin], own_rank: int
) -> dict[records.Origin, tuple[int, str]]:
    """Each device's rank, and a name that no other device of that rank has."""
    seen = collections.Counter[tuple[int, str]]()
    devices = {}
    for origin in origins:
        rank = own_rank if origin.rank is None else origin.rank
        seen[rank, origin.kind] += 1
        count = seen[rank, origin.kind]
        devices[origin] = rank, origin.kind if count == 1 else f"{origin.kind} #{count}"
    return devices


def _memory_curves(
    samples: Iterable[records.MemorySample], devices: dict[records.Origin, tuple[int, str]]
) -> list[Memory]:
    rows = collections.defaultdict(list)
    for origin, when, in_use, reserved in samples:
        rows[origin].append((when, in_use, reserved))
    curves = {origin: Samples.from_rows(each) for origin, each in rows.items()}
    return [
        Memory(*devices[origin], curve[np.argsort(curve.time, kind="stable")])
        for origin, curve in curves.items()
    ]
