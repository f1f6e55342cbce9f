"""Makes rows of the tasks' live records, working out what each task waited for."""

from collections.abc import Iterable
from typing import NamedTuple

import attrs

from millstream.base.sites import Site, quote
from millstream.tracing.model.columns import NEVER, NO_INDEX, NO_TIME, Numbering
from millstream.tracing.model.timeline import Category, Reason, SliceLabel, SliceState
from millstream.tracing.record import records
from millstream.tracing.record.entries import Entries
from millstream.tracing.record.spans import Batch, batch_of

_CATEGORIES = {category.word: category for category in Category}
_STATES = {state.word: int(state) for state in SliceState}
_REASONS = {reason.word: int(reason) for reason in Reason}
_NO_DETAIL = records.Detail()

NOT_YET = NEVER
"""The end of an unfinished task, until the end of the trace is known."""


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


class TaskRows:
    """Takes records in submit order."""

    def __init__(self, entries: Entries, wrapped: bool) -> None:
        self.rows: list[tuple[int, ...]] = []
        self.flows: list[tuple[int, ...]] = []
        self.streams: dict[records.Track, _Stream] = {}
        self.labels = Numbering[SliceLabel]()
        self.meetings = Numbering[str]()
        self.batches: dict[Batch, int] = {}  # The row of each one's own task.
        self._entries = entries
        self._wrapped = wrapped
        self._label_numbers: dict[tuple[records.Label, Site, str, bool, str], int] = {}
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
                behind = [_Cause(NOT_YET if followed is None else followed, NO_INDEX, NO_INDEX, 0)]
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
        if started is not None and ended is not None and detail.returned is not None:
            ended = min(max(detail.returned, started), ended)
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
            start = end = NOT_YET
        elif state == SliceState.RUNNING:
            start, end = NOT_YET if started is None else started, NOT_YET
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
        within, note, launcher = record.within, record.label.note, NO_INDEX
        if (batch := batch_of(within)) is not None:
            launcher = self.batches.get(batch, NO_INDEX)
            if batch.task == record.id:
                self.batches[batch] = row
                note = f"batch of {len(batch.items):,}" if batch.items else "batch"
        label = self._label(record.label, record.site, detail, note)
        meeting = self.meetings[detail.meeting] if detail.meeting else NO_INDEX
        step, span = self._entries.place(within, self._entries.rank(record.track.origin.rank))
        life = submitted, head, ready, start, joined, end
        self.rows.append(
            (lane, label, state, reason, meeting, step, span, launcher, NO_INDEX, *life)
        )
        if causes:
            sources = {c.row: c.reason for c in causes if c.row != NO_INDEX and c.lane != lane}
            self.flows += [(source, row, why, False) for source, why in sources.items()]
        for part, *times in detail.parts:
            # A GPU's parts are timed as they are issued, which may be long before their task runs.
            part_start, part_end = (min(max(time, start), end) for time in times)
            label = self._label(part, record.site, _NO_DETAIL, part.note, Category.PART)
            unknown = (Reason.UNKNOWN, NO_INDEX, step, span, launcher, NO_INDEX, *[NO_TIME] * 3)
            self.rows.append((lane, label, SliceState.OK, *unknown, part_start, NO_TIME, part_end))
        return _Cause(end, row, lane, reason)

    def _label(
        self,
        label: records.Label,
        site: Site,
        detail: records.Detail,
        note: str,
        category: Category | None = None,
    ) -> int:
        key = label, site, detail.error, detail.on_loop, note
        number = self._label_numbers.get(key)
        if number is None:
            described = SliceLabel(
                name=label.name,
                category=_CATEGORIES[label.category] if category is None else category,
                shapes=", ".join(map(str, label.shapes)),
                nbytes=int(label.nbytes),
                note=note,
                source=quote(site),
                error=detail.error,
                on_loop=detail.on_loop,
            )
            number = self._label_numbers[key] = self.labels[described]
        return number
