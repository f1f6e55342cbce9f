"""The host's own part in a recording: its spans, and its awaits."""

import collections
from collections.abc import Iterable, Mapping

import attrs
import numpy as np

from millstream.tracing.model.columns import NO_INDEX, Numbering
from millstream.tracing.model.timeline import (
    Category,
    Nesting,
    SliceLabel,
    SpanPath,
    Tasks,
    Timeline,
    TraceLane,
)
from millstream.tracing.record import records
from millstream.tracing.record.spans import Span

AWAIT = "await"


class SpanPaths:
    """Numbers the paths of spans, in the order in which their tasks were submitted."""

    def __init__(self) -> None:
        self.paths = Numbering[SpanPath]()
        # These go by identity, since spans compare as text. The records keep them alive.
        self._numbers: dict[int, int] = {}
        self._nestings: dict[int, Nesting] = {}
        self._entries = collections.Counter[tuple[int, str]]()

    def number(self, span: str | None) -> int:
        if not span:
            return NO_INDEX
        number = self._numbers.get(id(span))
        if number is None:
            path = SpanPath.of(self._nesting(span)) if isinstance(span, Span) else SpanPath(span)
            number = self._numbers[id(span)] = self.paths[path]
        return number

    def _nesting(self, span: Span) -> Nesting:
        if span.outer is None:
            return ((str(span), 0),)
        if id(span) not in self._nestings:
            name = span[len(span.outer) + 1 :]
            repeat = self._entries[id(span.outer), name]
            self._entries[id(span.outer), name] += 1
            self._nestings[id(span)] = (*self._nesting(span.outer), (name, repeat))
        return self._nestings[id(span)]


def with_awaits(
    timeline: Timeline,
    awaits: Iterable[records.Await],
    devices: Mapping[records.Origin, tuple[int, str]],
) -> Timeline:
    """Adds a lane of awaits to each device, of which `devices` has the rank and name."""
    lanes = Numbering[tuple[int, str]]()
    rows = [
        (len(timeline.lanes) + lanes[devices[origin]], since, until)
        for origin, since, until in awaits
        if origin in devices and timeline.start <= until and since <= timeline.end
    ]
    if not rows:
        return timeline
    lane, since, until = np.array(rows, np.int64).T
    start, end = (times.clip(timeline.start, timeline.end) for times in (since, until))
    label = np.full(len(rows), len(timeline.labels))
    slices = Tasks.of(len(rows), lane=lane, label=label, start=start, end=end)
    return attrs.evolve(
        timeline,
        lanes=[*timeline.lanes, *(TraceLane(*device, "awaits", "other") for device in lanes)],
        labels=[*timeline.labels, SliceLabel(AWAIT, Category.HOST)],
        tasks=Tasks.joined_from([timeline.tasks, slices]),
    )
