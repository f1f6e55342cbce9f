"""Divides a timeline's work into steps, by the span or range that launched it."""

import re
from collections.abc import Callable

import attrs
import numpy as np

from millstream.tracing.model.columns import (
    NO_INDEX,
    NO_TIME,
    Chronology,
    Column,
    Mask,
    Numbering,
    distinct,
    largest,
    lookup,
    outermost,
    pairs,
)
from millstream.tracing.model.timeline import (
    Category,
    Nesting,
    SliceState,
    SpanPath,
    StepRange,
    Timeline,
)

_PROFILER_STEP = re.compile(r"^ProfilerStep")
_DEEPEST_BATCH = 16  # Only in a damaged file could batches be inside each other for ever.


def work_of_steps(timeline: Timeline) -> tuple[Column, Column]:
    """Pairs of a row, and a step that it counts for. A batch serves many steps.

    A step has its own tasks, its items, and all that the functions of their batches submitted.
    """
    tasks = timeline.tasks
    counts = timeline.work() | (timeline.categories() == Category.ITEM)
    rows: Column = np.flatnonzero(counts & (tasks.step != NO_INDEX))
    found: list[tuple[Column, Column]] = [(rows, tasks.step[rows])]
    for _ in range(_DEEPEST_BATCH):
        rows, step = found[-1]
        items = np.flatnonzero(tasks.batch[rows] != NO_INDEX)
        if not len(items):
            break
        items = items[distinct(tasks.batch[rows[items]], step[items])[0]]
        inner = np.flatnonzero(counts & (tasks.launcher != NO_INDEX))
        inner = inner[np.argsort(tasks.launcher[inner], kind="stable")]
        batch, launchers = tasks.batch[rows[items]], tasks.launcher[inner]
        item, place = pairs(launchers.searchsorted(batch), launchers.searchsorted(batch, "right"))
        found.append((inner[place], step[items[item]]))
    rows, step = map(np.concatenate, zip(*found, strict=True))
    return rows, step


def with_steps(timeline: Timeline, pattern: re.Pattern[str] | None = None) -> Timeline:
    """Steps are the outermost spans or `ProfilerStep`s, or else those that `pattern` matches."""
    step = np.full(len(timeline.tasks), NO_INDEX, np.int32)
    steps: list[StepRange] = []
    for found, rows, own in (
        _from_spans(timeline, pattern),
        _from_ranges(timeline, pattern or _PROFILER_STEP),
    ):
        step[rows] = own + len(steps)
        steps += found
    return attrs.evolve(timeline, steps=steps, tasks=attrs.evolve(timeline.tasks, step=step))


def _from_spans(
    timeline: Timeline, pattern: re.Pattern[str] | None
) -> tuple[list[StepRange], Column, Column]:
    """The steps of our own tasks, the rows that are in one, and which one each is in."""

    def down_to_step(span: SpanPath) -> Nesting:
        nesting = span.nesting()
        names = enumerate((name for name, _ in nesting), 1)
        return nesting[: next((n for n, name in names if not pattern or pattern.search(name)), 0)]

    tasks, own = timeline.tasks, ~timeline.is_foreign()
    paths = Numbering[Nesting]({(): 0})
    spans = timeline.spans if own.any() else ()
    path = lookup(paths.column(map(down_to_step, spans)), np.where(own, tasks.span, NO_INDEX), 0)
    rows = np.flatnonzero(path)
    # The steps that the tasks have so far tell apart the entries into an outermost span.
    columns = path[rows], timeline.task_ranks()[rows], tasks.step[rows]
    keys = Numbering[tuple[int, ...]]()
    step = keys.column(zip(*(column.tolist() for column in columns), strict=True))
    nestings = list(paths)
    names = [SpanPath.of(nesting).text for nesting in nestings]

    def step_range(number: int, rank: int, former: int) -> StepRange:
        """One that was a step already keeps the times at which it was opened and closed."""
        is_same = former != NO_INDEX and timeline.steps[former].name == names[number]
        return timeline.steps[former] if is_same else StepRange(names[number], rank)

    steps = [step_range(*key) for key in keys]
    is_span = timeline.categories()[rows] == Category.SPAN
    for row, own_step in zip(rows[is_span].tolist(), step[is_span].tolist(), strict=True):
        is_itself = timeline.span_at(tasks.span[row]).nesting() == nestings[path[row]]
        if is_itself and steps[own_step].opened == NO_TIME:
            closed = tasks.end.item(row) if tasks.state[row] == SliceState.OK else NO_TIME
            steps[own_step] = steps[own_step]._replace(opened=tasks.start.item(row), closed=closed)
    return steps, rows, step


def _from_ranges(
    timeline: Timeline, pattern: re.Pattern[str]
) -> tuple[list[StepRange], Column, Column]:
    """The same for another profiler's tasks.

    Time decides, not the thread, since PyTorch launches a step's backward pass from another one.
    """
    tasks, rank, foreign = timeline.tasks, timeline.task_ranks(), timeline.is_foreign()
    ranges = _ranges_named(timeline, pattern.search, foreign)
    ranges = ranges[outermost(rank[ranges], tasks.start[ranges], tasks.end[ranges])]
    columns = (tasks.label, rank, tasks.start, tasks.end)
    steps = [
        StepRange(timeline.labels[label].name, *rest)
        for label, *rest in zip(*(column[ranges].tolist() for column in columns), strict=True)
    ]

    # Where a lane's launches are recorded, a task without one was launched before the profile.
    has_launches = largest(len(timeline.lanes), tasks.lane, tasks.submitted) != NO_TIME
    on_host = (timeline.categories()[ranges] == Category.HOST).any()
    launched = np.where(has_launches[tasks.lane] & on_host, tasks.submitted, tasks.start)
    rows = np.flatnonzero(foreign & timeline.work() & bool(steps))
    opened = Chronology(np.arange(len(ranges)), rank[ranges], tasks.start[ranges])
    step = opened.latest(rank[rows], launched[rows])
    inside = launched[rows] < lookup(tasks.end[ranges], step, NO_TIME)
    return steps, np.r_[ranges, rows[inside]], np.r_[np.arange(len(ranges)), step[inside]]


def _ranges_named(timeline: Timeline, matches: Callable[[str], object], among: Mask) -> Column:
    """The host's ranges of that name. Failing those, the ranges drawn on a device."""
    named = timeline.named(matches, among & ~timeline.stream_tasks())
    on_host = named & (timeline.categories() == Category.HOST)
    return np.flatnonzero(on_host if on_host.any() else named)
