"""What a replay declares that it reads and writes of its caller's memory.

Bytes that the function overwrites before it reads them are not read, so a replay heals a failure
just where its steps would have. Views that lie side by side are declared as one, which is cheaper.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from millstream.kernels.graphs.program import Base, Program, View
from millstream.memory.history.byteset import ByteSet
from millstream.memory.layout import layout_of
from millstream.memory.spec import Shape

Span = tuple[int, int]


def span_of(view: View) -> Span | None:
    """The view's bytes, if they have no gaps."""
    layout = view.layout
    if layout is None or layout.repeats or layout.high - layout.low != layout.nbytes:
        return None
    return view.offset + layout.low, view.offset + layout.high


def bytes_at(base: Base, span: Span) -> View:
    return View(base, layout_of((span[1] - span[0],), np.dtype("uint8")), span[0])


@attrs.define
class Cover:
    """Some bytes of one base."""

    base: Base
    whole: bool = False
    spans: list[Span] = attrs.field(factory=list)  # In order, and apart from each other.
    strided: dict[View, None] = attrs.field(factory=dict)

    def add(self, view: View) -> None:
        if view.whole:
            self.whole = True
        elif (span := span_of(view)) is None:
            self.strided[view] = None
        elif span[0] < span[1]:
            touching = [each for each in self.spans if each[0] <= span[1] and span[0] <= each[1]]
            starts, stops = zip(span, *touching, strict=True)
            self.spans = sorted({*self.spans} - {*touching} | {(min(starts), max(stops))})

    def missing(self, view: View) -> list[View]:
        """Views that hold all the bytes of `view` that this doesn't."""
        if view.layout is None:
            return [view]
        if self.whole or view in self.strided:
            return []
        extent = view.offset + view.layout.low, view.offset + view.layout.high
        gaps = list(self._gaps(*extent))
        strided = [each for each in self.strided if each.overlaps(view)]
        if gaps == [extent] and not strided:
            return [view]
        if not gaps or (span_of(view) is not None and not strided):
            return [bytes_at(self.base, gap) for gap in gaps]
        left = _bytes_of(view) & ByteSet(np.array(gaps, np.int64).ravel())
        for each in strided:
            left -= _bytes_of(each)
        starts, widths = left.edges[::2], np.diff(left.edges)[::2]
        return [
            part
            for width in np.unique(widths).tolist()
            for part in _lattices(self.base, starts[widths == width], (width,), (1,))
        ]

    def views(self) -> list[View]:
        if self.whole:
            return [self.base.root]
        return [*(bytes_at(self.base, span) for span in self.spans), *self.strided]

    def _gaps(self, start: int, stop: int) -> Iterator[Span]:
        for low, high in self.spans:
            if start < min(low, stop):
                yield start, min(low, stop)
            start = max(start, high)
        if start < stop:
            yield start, stop


def _bytes_of(view: View) -> ByteSet:
    assert view.layout is not None
    return ByteSet.of(view.layout, view.offset)


def _lattices(base: Base, starts: Any, shape: Shape, strides: Shape) -> Iterator[View]:
    """Few views for a pattern of bytes at each of these offsets: evenly spaced ones are an axis."""
    steps = np.diff(starts)
    turns = [*(np.flatnonzero(np.diff(steps)) + 1).tolist(), len(steps)]
    runs: dict[tuple[int, int], list[int]] = {}
    first = 0
    for last in turns:
        if last > first:
            runs.setdefault((last - first + 1, int(steps[first])), []).append(starts[first])
            first = last + 1
    for (count, step), offsets in runs.items():
        yield from _lattices(base, np.array(offsets), (count, *shape), (step, *strides))
    if first < len(starts):
        yield View(base, layout_of(shape, np.dtype("uint8"), strides), int(starts[first]))


def declared(program: Program) -> tuple[list[View], list[View]]:
    """The reads and the writes."""
    external = [base for base in program.bases() if base.external]
    read = {base: Cover(base) for base in external}
    written = {base: Cover(base) for base in external}
    for step in program.steps:
        for view in step.reads:
            if view.base.external:
                for part in written[view.base].missing(view):
                    read[view.base].add(part)
        for view in step.writes:
            if view.base.external:
                written[view.base].add(view)
    return (
        [view for cover in read.values() for view in cover.views()],
        [view for cover in written.values() for view in cover.views()],
    )
