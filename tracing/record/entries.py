"""Numbers the entries into spans: the path of each, and the step that each outermost one is."""

import collections
from collections.abc import Callable

from millstream.tracing.model.columns import NO_INDEX, Numbering
from millstream.tracing.model.timeline import Nesting, SpanPath, StepRange
from millstream.tracing.record.spans import Batch, Span

_NOWHERE = NO_INDEX, NO_INDEX


class Entries:
    """A span whose tasks are on several ranks is a step of each."""

    def __init__(self, own_rank: int, times: Callable[[Span], tuple[int, int]]) -> None:
        """`times` tells when a span was opened and closed, as far as the trace knows."""
        self.paths = Numbering[SpanPath]()
        self.steps: list[StepRange] = []
        self.times = times
        self._own_rank = own_rank
        self._places: dict[tuple[Span, int], tuple[int, int]] = {}
        self._nestings: dict[Span, Nesting] = {}
        self._repeats = collections.Counter[tuple[Span | None, str]]()

    def rank(self, rank: int | None) -> int:
        return self._own_rank if rank is None else rank

    def place(self, span: Span | Batch | None, rank: int) -> tuple[int, int]:
        """The step and the path of what is inside the span, on that rank."""
        if not isinstance(span, Span):
            return _NOWHERE
        place = self._places.get((span, rank))
        if place is None:
            step, _ = self.place(span.outer, rank)
            if span.outer is None and span.batch is None:
                step = len(self.steps)
                self.steps.append(StepRange(span.name, rank, *self.times(span)))
            place = self._places[span, rank] = step, self.paths[SpanPath.of(self._nesting(span))]
        return place

    def known_place(self, span: Span | None, rank: int) -> tuple[int, int]:
        return _NOWHERE if span is None else self._places.get((span, rank), _NOWHERE)

    def include(self, span: Span) -> None:
        """Give a place to a span that has no task."""
        if span not in self._nestings:
            self.place(span, self.rank(span.rank))

    def all(self) -> list[tuple[Span, int]]:
        return list(self._places)

    def _nesting(self, span: Span) -> Nesting:
        nesting = self._nestings.get(span)
        if nesting is None:
            nesting = () if span.outer is None else self._nesting(span.outer)
            repeat = 0
            if span.outer is not None or span.batch is not None:  # Otherwise its step tells.
                repeat = self._repeats[span.outer, span.name]
                self._repeats[span.outer, span.name] += 1
            nesting = self._nestings[span] = (*nesting, (span.name, repeat))
        return nesting
