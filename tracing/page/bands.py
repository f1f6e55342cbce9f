"""Lays out steps, and the spans inside them, as bands over the work that they launched."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from millstream.tracing.analysis.results import RankSummary
from millstream.tracing.model import layout
from millstream.tracing.model.columns import (
    NEVER,
    NO_INDEX,
    NO_TIME,
    Column,
    Mask,
    Numbering,
    Table,
    distinct,
    holding,
    lookup,
)
from millstream.tracing.model.timeline import Category, Nesting, SpanPath, Timeline

_DEEPEST_SPAN = 2


@attrs.frozen(eq=False)
class Bands(Table):
    name: Column = attrs.field(metadata=holding(np.int64))  # The number of a text.
    rank: Column = attrs.field(metadata=holding(np.int64))
    step: Column = attrs.field(metadata=holding(np.int64, NO_INDEX))  # For a step, its id.
    parent: Column = attrs.field(metadata=holding(np.int64, NO_INDEX))  # For a span, a band.
    start: Column = attrs.field(metadata=holding(np.int64))
    end: Column = attrs.field(metadata=holding(np.int64))


class Banding(NamedTuple):
    bands: Bands  # Row by row. Those of one row are in order, and don't overlap.
    piles: list[dict[str, object]]  # Each has a rank's steps, or its spans of one depth, in rows.
    innermost: Column  # For each task, its band.
    of_step: Column  # For each step, its band.


def find_bands(timeline: Timeline, ranks: Sequence[RankSummary], texts: Numbering[str]) -> Banding:
    tasks = timeline.tasks
    tables: list[Bands] = []
    piles: list[dict[str, object]] = []

    def add(bands: Bands, caption: str) -> Column:
        """Piles the bands up below the others, and returns the numbers that they get."""
        numbers = np.empty(len(bands), np.int64)
        for rank, own, counts in _piles(bands):
            numbers[own] = sum(map(len, tables)) + np.arange(len(own))
            tables.append(bands[own])
            piles.append({"rank": rank, "name": caption, "counts": counts})
        return numbers

    steps = _steps(ranks, texts)
    band_of_step = np.full(len(timeline.steps), NO_INDEX)
    band_of_step[steps.step] = add(steps, "steps")
    innermost = lookup(band_of_step, tasks.step)

    for depth, (members, names, firsts) in enumerate(_span_runs(timeline, texts)):
        start, end = _extents(timeline, members, firsts)
        spans = Bands.of(
            len(firsts),
            name=names[firsts],
            rank=timeline.task_ranks()[members[firsts]],
            parent=innermost[members[firsts]],
            start=start,
            end=end,
        )
        numbers = add(spans, "" if depth else "spans")
        innermost[members] = np.repeat(numbers, np.diff(firsts, append=len(members)))
    return Banding(Bands.joined_from(tables), piles, innermost, band_of_step)


def _steps(ranks: Sequence[RankSummary], texts: Numbering[str]) -> Bands:
    """A step's band is the stretch by which it is compared with others."""
    rows = []
    for rank in ranks:
        for step in rank.steps:
            start = round(step.pace_start_us * 1000)
            end = start + round(step.pace_us * 1000)
            rows.append((texts[step.name], rank.rank, step.id, NO_INDEX, start, end))
    return Bands.from_rows(rows)


def _extents(timeline: Timeline, members: Column, firsts: Column) -> tuple[Column, Column]:
    """A span that awaited its work lasts as long as it was open. Any other lies over its work."""
    own, category = timeline.tasks[members], timeline.categories()[members]
    is_span = category == Category.SPAN
    begins = np.where(category == Category.ITEM, own.submitted, own.start)
    done = np.maximum.reduceat(np.where(is_span, NO_TIME, own.end), firsts)
    end = np.maximum.reduceat(own.end, firsts)
    awaited = np.maximum.reduceat(np.where(is_span, own.end, NO_TIME), firsts) >= done
    first_work = np.minimum.reduceat(np.where(is_span, NEVER, begins), firsts)
    return np.where(awaited, np.minimum.reduceat(begins, firsts), first_work), end


def _span_runs(
    timeline: Timeline, texts: Numbering[str]
) -> Iterator[tuple[Column, Column, Column]]:
    """For each depth: the tasks in a span, that span's name, and where each span's tasks begin.

    Its items and its own slice count as tasks here. Where a trace has no slices for spans, a span
    is a run of tasks that were submitted one after the other under its name.
    """
    tasks, rank = timeline.tasks, timeline.task_ranks()
    # Each of our own outermost spans is a step, unless the trace has too little of it.
    banded = timeline.is_foreign() | (tasks.step != NO_INDEX)
    counts = np.isin(timeline.categories(), (Category.SPAN, Category.ITEM))
    counts |= timeline.stream_tasks()
    members = np.flatnonzero(counts & banded & (tasks.end >= timeline.start))
    # The ranges that a profiler put on a stream are drawn there, and need no band as well.
    drawn = {each.name for each in timeline.labels if each.category == Category.ANNOTATION}
    columns = tasks.step[members], tasks.span[members], tasks.label[members]
    examples, path = distinct(*columns)
    step_names = [*(step.name for step in timeline.steps), ""]  # NO_INDEX finds the last.
    paths = [
        _spans_within(step_names[step], timeline.span_at(span), timeline.labels[label].op, drawn)
        for step, span, label in zip(*(each[examples].tolist() for each in columns), strict=True)
    ]
    if not any(paths):
        return
    levels = []  # For each depth, every member's name and repeat there.
    for depth in range(min(max(map(len, paths)), _DEEPEST_SPAN)):
        entries = [
            (texts[each[depth][0]], each[depth][1]) if depth < len(each) else (NO_INDEX, 0)
            for each in paths
        ]
        levels.append(np.array(entries)[path].T)
    has_slices = ~timeline.is_foreign()[members] & bool(len(timeline.rows_of(Category.SPAN)))
    by_entry = np.concatenate(levels)[::-1] * has_slices
    own = tasks[members]
    order = np.lexsort([own.start, own.submitted, *by_entry, own.step, rank[members]])
    members = members[order]
    begins = _changes(tasks.step[members]) | _changes(rank[members])
    for level in levels:
        names, repeats = level[:, order]
        begins |= _changes(names) | _changes(repeats)
        inside = names != NO_INDEX
        yield members[inside], names[inside], np.flatnonzero(begins[inside])


def _changes(values: Column) -> Mask:
    differs: Mask = np.r_[True, values[1:] != values[:-1]]
    return differs


def _spans_within(step: str, span: SpanPath, op: str, drawn: set[str]) -> Nesting:
    """The spans around a task that are inside its step, from the outermost.

    Another profiler's spans end with its operators, such as `aten::mm`, which get no band.
    """
    nesting = span.nesting()
    names = [name for name, _ in nesting]
    # Our own step is named by its whole path, and another profiler's by its range alone.
    paths = itertools.accumulate(names, lambda outer, name: f"{outer}/{name}")
    depths = (n for n, both in enumerate(zip(names, paths, strict=True), 1) if step in both)
    inside = [level for level in nesting[next(depths, 0) :] if level[0]]
    if not op:
        return tuple(inside)
    ranges = itertools.takewhile(lambda level: level[0] != op and "::" not in level[0], inside)
    return tuple(level for level in ranges if level[0] not in drawn)


def _piles(bands: Bands) -> Iterator[tuple[int, Column, list[int]]]:
    """Each rank, its bands row by row, and the length of each row."""
    if not len(bands):
        return
    order = np.lexsort((bands.end, bands.start, bands.rank))
    for own in np.split(order, np.flatnonzero(np.diff(bands.rank[order])) + 1):
        levels = layout.stack(bands.start[own], bands.end[own])
        by_row = own[np.argsort(levels, kind="stable")]
        yield int(bands.rank[own[0]]), by_row, np.bincount(levels).tolist()
