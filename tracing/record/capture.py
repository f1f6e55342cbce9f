"""Turns the runtime's live records into a timeline, working out what each task waited for."""

import collections
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from millstream.base.sites import Site, quote
from millstream.tracing.launcher import launcher_rank
from millstream.tracing.model.columns import NEVER, NO_INDEX, NO_TIME, Numbering
from millstream.tracing.model.peers import with_peer_flows
from millstream.tracing.model.ring import whole_stretch
from millstream.tracing.model.timeline import (
    Category,
    Flows,
    Memory,
    Reason,
    Samples,
    SliceLabel,
    SliceState,
    StepRange,
    Tasks,
    Timeline,
    TraceLane,
)
from millstream.tracing.record import records
from millstream.tracing.record.host import SpanPaths, with_awaits
from millstream.tracing.record.records import Log
from millstream.tracing.record.spans import Span

_CATEGORIES = {category.word: category for category in Category}
_STATES = {state.word: int(state) for state in SliceState}
_REASONS = {reason.word: int(reason) for reason in Reason}
_NO_DETAIL = records.Detail()

_NOT_YET = NEVER
"""The end of an unfinished task, until the end of the trace is known."""


def capture(log: Log, opened: int) -> Timeline:
    """The log as it stands. `opened` is when recording began, by `time.perf_counter_ns`.

    A bounded log has room for one task more than it shows, to tell whether it has dropped any.
    """
    # Copying a deque is atomic, whereas iterating fails if another thread appends.
    logged, samples, awaits = list(log.tasks), list(log.memory), list(log.awaits)
    wrapped = len(logged) == log.tasks.maxlen
    builder = _Builder(wrapped)
    for record in logged[1:] if wrapped else logged:
        builder.add(record)

    tasks = Tasks.from_rows(builder.rows)
    if wrapped:
        oldest = tasks.submitted[tasks.submitted != NO_TIME].min(initial=_NOT_YET).item()
        samples = [sample for sample in samples if sample[1] >= oldest]
    start, end = _window(tasks, [sample[1] for sample in samples], opened)
    tasks = attrs.evolve(
        tasks,
        head=np.where(tasks.head == _NOT_YET, NO_TIME, tasks.head),
        ready=np.where(tasks.ready == _NOT_YET, NO_TIME, tasks.ready),
        start=np.minimum(tasks.start, end),
        joined=np.minimum(tasks.joined, end),
        end=np.minimum(tasks.end, end),
    )

    origins = dict.fromkeys([track.origin for track in builder.streams] + [s[0] for s in samples])
    named_ranks = {origin.rank for origin in origins if origin.rank is not None}
    if len(named_ranks) > 1:
        named_ranks.update(range(max(named_ranks)))  # A rank may have done nothing at all.
    own_rank = min(named_ranks, default=launcher_rank())
    devices = _name_devices(origins, own_rank or 0)
    timeline = Timeline(
        lanes=[
            TraceLane(*devices[track.origin], track.name, "queue" if track.concurrent else "stream")
            for track in builder.streams
        ],
        labels=list(builder.labels),
        meetings=list(builder.meetings),
        steps=[_placed(step, own_rank or 0, start, end) for step in builder.steps],
        spans=list(builder.spans.paths),
        tasks=tasks,
        flows=Flows.from_rows(builder.flows),
        memory=_memory_curves(samples, devices),
        ranks=sorted(named_ranks) or [own_rank or 0],
        ranked=own_rank is not None,
        start=start,
        end=end,
        epoch=time.time_ns() - time.perf_counter_ns(),
    )
    timeline = with_awaits(timeline, awaits, devices).rebased()
    if wrapped:
        timeline = whole_stretch(timeline)
    return with_peer_flows(timeline.select(np.ones(len(timeline.tasks), bool)))


def _window(tasks: Tasks, sample_times: Sequence[int], opened: int) -> tuple[int, int]:
    times = np.concatenate(
        [tasks.submitted, tasks.start, tasks.end, np.array(sample_times, np.int64)]
    )
    times = times[(times != NO_TIME) & (times != _NOT_YET)]
    now = time.perf_counter_ns()
    if not len(times):
        return now, now
    first, last = int(times.min()), int(times.max())
    # A simulated device has a clock of its own, on which the present is the last time seen.
    real_clock = opened <= last <= now
    return first, now if real_clock and (tasks.end == _NOT_YET).any() else last


def _placed(step: StepRange, own_rank: int, start: int, end: int) -> StepRange:
    """A span's times count only inside the trace, which rules out a simulation's other clock."""
    opened, closed = (when if start <= when <= end else NO_TIME for when in step[2:])
    return StepRange(step.name, own_rank if step.rank == NO_INDEX else step.rank, opened, closed)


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


class _Cause(NamedTuple):
    """Something that a task is ordered after. The greatest is the one that it waited for."""

    end: int
    row: int  # NO_INDEX if the task was submitted before the trace begins.
    lane: int
    reason: int


@attrs.define
class _Stream:
    lane: int
    last: _Cause | None = None
    waits: list[_Cause] = attrs.field(factory=list)  # Of the markers since the last task.


class _Builder:
    """Takes records in submit order."""

    def __init__(self, wrapped: bool) -> None:
        self.rows: list[tuple[int, ...]] = []
        self.flows: list[tuple[int, ...]] = []
        self.streams: dict[records.Track, _Stream] = {}
        self.labels = Numbering[SliceLabel]()
        self.meetings = Numbering[str]()
        self.spans = SpanPaths()
        self.steps: list[StepRange] = []
        self._step_numbers = Numbering[tuple[str, int | None, int]]()
        self._wrapped = wrapped
        self._label_numbers: dict[tuple[records.Label, Site, str], int] = {}
        # By record id: a task itself, or the tasks that a marker stands after.
        self._behind: dict[int, _Cause | list[_Cause]] = {}
        self._queues: set[int] = set()

    def add(self, record: records.Record) -> None:
        track = record.track
        stream = self.streams.get(track)
        if stream is None:
            stream = self.streams[track] = _Stream(len(self.streams))
            if track.concurrent:
                self._queues.add(stream.lane)
        causes = stream.waits
        if record.causes:
            causes = self._latest_of_each_stream([*causes, *self._causes(record)])

        if record.label.category == "annotation":
            # It is drawn, but what follows waits for its causes.
            self._add_task(record, stream, [])
        if record.label.category in ("marker", "annotation"):
            self._behind[record.id] = [*causes, stream.last] if stream.last else causes
            # Of a queue's markers, only the waits hold up what follows.
            if not track.concurrent or record.label.name == "wait":
                stream.waits = causes
        else:
            task = self._add_task(record, stream, causes)
            self._behind[record.id] = task
            if not track.concurrent:
                stream.last, stream.waits = task, []

    def _causes(self, record: records.Record) -> Iterable[_Cause]:
        for identity, word in record.causes:
            behind = self._behind.get(identity)
            if behind is None:
                # A task from before the trace is known only to have ended by its first follower.
                followed = record.ended if record.started is None else record.started
                behind = [_Cause(_NOT_YET if followed is None else followed, NO_INDEX, NO_INDEX, 0)]
                self._behind[identity] = behind
            elif isinstance(behind, _Cause):
                behind = [behind]
                if word == "event" and record.label.category != "marker":
                    word = "data"  # It takes that task's result as an argument.
            for cause in behind:
                yield _Cause(cause.end, cause.row, cause.lane, _REASONS[word])

    def _latest_of_each_stream(self, causes: list[_Cause]) -> list[_Cause]:
        """Drops what stream order implies, so that a long run of markers stays cheap."""
        if len(causes) < 16:
            return causes
        causes.sort(key=lambda cause: cause.row)
        latest = {(c.lane, c.row if c.lane in self._queues else 0): c for c in causes}
        return list(latest.values())

    def _add_task(self, record: records.Record, stream: _Stream, causes: list[_Cause]) -> _Cause:
        # A worker may be moving the task on, so the state is read before the times that it implies.
        state, started, ended = _STATES[record.state], record.started, record.ended
        if started is not None and ended is None:
            state = SliceState.RUNNING
        detail = record.detail or _NO_DETAIL
        submitted = record.submitted
        if submitted is None:
            submitted = NO_TIME

        head = submitted
        if stream.last is not None:
            head = max(head, stream.last.end)
        elif self._wrapped and started is not None and not causes:
            head = started  # What stood before it has left the ring.
        ready, reason = head, int(Reason.UNKNOWN)
        if causes and (latest := max(causes)).end > head:
            ready, reason = latest.end, latest.reason

        if state == SliceState.QUEUED:
            start = end = _NOT_YET
        elif state == SliceState.RUNNING:
            start, end = _NOT_YET if started is None else started, _NOT_YET
        elif started is None or ended is None or state == SliceState.SKIPPED:
            # A dropped task keeps its place in the order, so it is drawn where its turn came.
            start = end = ready if ended is None else max(ready, ended)
        else:
            start, end = min(started, ended), ended
        if start < ready:
            # A GPU's times are measured apart from the host's.
            submitted, head, ready = min(submitted, start), min(head, start), min(ready, start)

        joined = NO_TIME
        if detail.joined is not None:
            joined = min(max(detail.joined, start), end)
        elif record.label.category == "collective" and state != SliceState.OK:
            joined = end

        row, lane = len(self.rows), stream.lane
        label = self._label(record.label, record, detail.error)
        meeting = self.meetings[detail.meeting] if detail.meeting else NO_INDEX
        step, span = self._step(record), self.spans.number(record.span)
        life = submitted, head, ready, start, joined, end
        self.rows.append((lane, label, state, reason, meeting, step, span, NO_INDEX, *life))
        if causes:
            sources = {c.row: c.reason for c in causes if c.row != NO_INDEX and c.lane != lane}
            self.flows += [(source, row, why, False) for source, why in sources.items()]
        for part, *times in detail.parts:
            # A GPU's parts are timed as they are issued, which may be long before their task runs.
            part_start, part_end = (min(max(time, start), end) for time in times)
            label = self._label(part, record, "", Category.PART)
            unknown = (Reason.UNKNOWN, NO_INDEX, step, span, NO_INDEX, NO_TIME, NO_TIME, NO_TIME)
            self.rows.append((lane, label, SliceState.OK, *unknown, part_start, NO_TIME, part_end))
        return _Cause(end, row, lane, reason)

    def _step(self, record: records.Record) -> int:
        if not (span := record.span):
            return NO_INDEX
        if isinstance(span, Span):
            span = span.outermost()
            name, opened, closed = str(span), span.opened, span.closed or NO_TIME
        else:
            name, opened, closed = span.partition("/")[0], NO_TIME, NO_TIME
        rank = record.track.origin.rank
        number = self._step_numbers[name, rank, opened]
        if number == len(self.steps):
            self.steps.append(StepRange(name, NO_INDEX if rank is None else rank, opened, closed))
        return number

    def _label(
        self,
        label: records.Label,
        record: records.Record,
        error: str,
        category: Category | None = None,
    ) -> int:
        key = label, record.site, error
        number = self._label_numbers.get(key)
        if number is None:
            described = SliceLabel(
                name=label.name,
                category=_CATEGORIES[label.category] if category is None else category,
                shapes=", ".join(map(str, label.shapes)),
                nbytes=int(label.nbytes),
                note=label.note,
                source=quote(record.site),
                error=error,
            )
            number = self._label_numbers[key] = self.labels[described]
        return number
