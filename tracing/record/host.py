"""The host's own part in a recording: its awaits, spans, batches' items, stalls and crashes.

Each is a slice that is not work, on a lane of its kind. They follow the tasks, in that order.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from millstream.tracing.model.columns import NO_INDEX, NO_TIME, Numbering
from millstream.tracing.model.timeline import (
    Category,
    Reason,
    SliceLabel,
    SliceState,
    Tasks,
    Timeline,
    TraceLane,
)
from millstream.tracing.record import records
from millstream.tracing.record.entries import Entries
from millstream.tracing.record.spans import Batch, Item, batch_of
from millstream.tracing.record.stalls import Hold

AWAIT = "await"


class HostSlices:
    """Adds slices to a timeline, whose window is settled."""

    def __init__(self, timeline: Timeline, entries: Entries, rows: Mapping[Batch, int]) -> None:
        """`rows` has the row of each batch's own task."""
        self._timeline, self._entries, self._rows = timeline, entries, rows
        self._lanes = Numbering[tuple[int, str, str]]()
        self._labels = Numbering[SliceLabel]()
        self._loops = Numbering[int]()
        self._tables = [timeline.tasks]

    def timeline(self) -> Timeline:
        timeline = self._timeline
        return attrs.evolve(
            timeline,
            lanes=[*timeline.lanes, *(TraceLane(*lane, "other") for lane in self._lanes)],
            labels=[*timeline.labels, *self._labels],
            tasks=Tasks.joined_from(self._tables),
            steps=self._entries.steps,
            spans=list(self._entries.paths),
        )

    def add_awaits(
        self, awaits: Iterable[records.Await], devices: Mapping[records.Origin, tuple[int, str]]
    ) -> None:
        """`devices` has each one's rank and name."""
        rows = []
        for origin, since, until, span in awaits:
            if origin in devices and self._overlaps(since, until):
                rank, device = devices[origin]
                lane = self._lane(rank, device, "awaits")
                rows.append((lane, since, until, *self._entries.place(span, rank)))
        if rows:
            label = self._label(SliceLabel(AWAIT, Category.HOST))
            self._add(("lane", "start", "end", "step", "span"), rows, label=[label] * len(rows))

    def add_items(self, items: Iterable[Item]) -> None:
        """An item has the life of a task, which runs when its batch does."""
        timeline, tasks, rows = self._timeline, self._timeline.tasks, []
        for item in items:
            rank, batch = self._entries.rank(item.rank), self._row_of(item.batch)
            end = timeline.end if item.ended is None else item.ended
            start, name, on_loop = end if item.taken is None else item.taken, "item", False
            state = SliceState.QUEUED if item.taken is None else SliceState.RUNNING
            if batch != NO_INDEX:
                start, end = tasks.start.item(batch), tasks.end.item(batch)
                label = timeline.label_of(batch)
                name, on_loop = label.name, label.on_loop
            if item.ended is not None:
                state = SliceState.FAILED if item.error else SliceState.OK
            if not self._overlaps(item.added, end):
                continue
            added, due = min(item.added, start), start if item.due is None else min(item.due, start)
            rows.append(
                (
                    self._lane(rank, "host", "items"),
                    self._label(SliceLabel(name, Category.ITEM, error=item.error, on_loop=on_loop)),
                    SliceState.CANCELLED if item.is_cancelled else state,
                    *self._entries.place(item.within, rank),
                    self._row_of(batch_of(item.within)),
                    batch,
                    *(added, added, due, start, end),
                )
            )
        names = "lane", "label", "state", "step", "span", "launcher", "batch"
        times = "submitted", "head", "ready", "start", "end"
        self._add((*names, *times), rows, reason=[Reason.BATCH] * len(rows))

    def add_spans(self) -> None:
        """Those of the tasks and items too, so it comes after them."""
        rows = []
        for span, rank in self._entries.all():
            opened, closed = self._entries.times(span)
            until = self._timeline.end if closed == NO_TIME else closed
            if opened != NO_TIME and self._overlaps(opened, until):
                lane = self._lane(rank, self._host(span.thread), "spans")
                label = self._label(SliceLabel(span.name, Category.SPAN))
                state = SliceState.RUNNING if closed == NO_TIME else SliceState.OK
                rows.append((lane, label, state, *self._entries.place(span, rank), opened, until))
        self._add(("lane", "label", "state", "step", "span", "start", "end"), rows)

    def add_stalls(self, holds: Sequence[Hold]) -> None:
        """Ranks may share a loop. Each that has spans there gets its stalls."""
        ranks = collections.defaultdict(set)
        for span, rank in self._entries.all() if holds else ():
            ranks[span.thread].add(rank)
        rows = [
            (
                self._lane(rank, self._host(hold.thread), "event loop"),
                self._label(hold.label),
                *self._entries.known_place(hold.span, rank),
                *(hold.since, hold.until),
            )
            for hold in holds
            if self._overlaps(hold.since, hold.until)
            for rank in sorted(ranks[hold.thread]) or [self._entries.rank(None)]
        ]
        self._add(("lane", "label", "step", "span", "start", "end"), rows)

    def add_crashes(self, crashes: Iterable[records.Crash]) -> None:
        rows = []
        for what, rank, when, error, stack in crashes:
            lane = self._lane(self._entries.rank(rank), "host", "errors")
            label = self._label(
                SliceLabel(
                    what, Category.CRASH, source=stack.source(), error=error, stack=stack.text()
                )
            )
            rows.append((lane, label, SliceState.FAILED, when, when))
        self._add(("lane", "label", "state", "start", "end"), rows)

    def _add(self, names: Sequence[str], rows: Sequence[Sequence[int]], **more: Any) -> None:
        columns = dict(zip(names, np.array(rows, np.int64).reshape(-1, len(names)).T, strict=True))
        for name in columns.keys() & {"submitted", "head", "ready", "start", "end"}:
            columns[name] = columns[name].clip(self._timeline.start, self._timeline.end)
        self._tables.append(Tasks.of(len(rows), **columns, **more))

    def _overlaps(self, since: int, until: int) -> bool:
        return self._timeline.start <= until and since <= self._timeline.end

    def _row_of(self, batch: Batch | None) -> int:
        return NO_INDEX if batch is None else self._rows.get(batch, NO_INDEX)

    def _host(self, thread: int) -> str:
        """A device's name for a thread, which ties its spans to the stalls of its loop."""
        number = self._loops[thread]
        return f"host #{number + 1}" if number else "host"

    def _lane(self, rank: int, device: str, name: str) -> int:
        return len(self._timeline.lanes) + self._lanes[rank, device, name]

    def _label(self, label: SliceLabel) -> int:
        return len(self._timeline.labels) + self._labels[label]
