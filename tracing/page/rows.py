"""Sorts a timeline's tasks into the rows that the page draws."""

import attrs
import numpy as np

from millstream.tracing.model import layout
from millstream.tracing.model.columns import Column, Numbering
from millstream.tracing.model.timeline import Category, Timeline, TraceLane


def arrange(timeline: Timeline) -> tuple[list[dict[str, object]], Column]:
    """The lanes, each with the tier and the length of its rows, and the tasks in that order.

    Spans and the items of batches are left out, since the page has bands and lists for them.
    """
    tasks = timeline.tasks
    lanes = []
    order: list[Column] = [np.zeros(0, np.int64)]
    for lane, members in _lanes(timeline):
        rows = []
        for tier, own in _tiers(timeline, lane, members).items():
            levels = layout.stack(tasks.start[own], tasks.end[own])
            # A stream runs one task at a time, so the few that overlap another get a lesser row.
            rest = "overlap" if (tier, lane.kind) == ("task", "stream") else tier
            counts = enumerate(np.bincount(levels).tolist())
            rows += [(rest if level else tier, count) for level, count in counts]
            order.append(own[np.argsort(levels, kind="stable")])
        lanes.append(attrs.asdict(lane) | {"rows": rows})
    return lanes, np.concatenate(order)


def _lanes(timeline: Timeline) -> list[tuple[TraceLane, Column]]:
    """The lanes that have slices to draw. Our own are in the same order on every rank.

    A stream such as "compute/comm", which a graph made for itself, comes after "compute".
    """
    is_drawn = ~np.isin(timeline.categories(), (Category.SPAN, Category.ITEM))
    lanes = [(lane, rows[is_drawn[rows]]) for _, lane, rows in layout.lanes_in_order(timeline)]
    lanes = [(lane, rows) for lane, rows in lanes if len(rows)]
    devices, families = Numbering[tuple[int, str]](), Numbering[str]()

    def place(lane: TraceLane) -> tuple[int, int, str]:
        device = devices[lane.rank, lane.device]
        if lane.foreign:
            return device, 0, ""
        return device, families[lane.name.partition("/")[0]], lane.name

    return sorted(lanes, key=lambda each: place(each[0]))


def _tiers(timeline: Timeline, lane: TraceLane, members: Column) -> dict[str, Column]:
    """Where a stream's slices overlap, ranges go above its tasks, and parts and waits below."""
    if lane.kind == "other":
        return {"host": members}
    tasks, categories = timeline.tasks, timeline.categories()[members]
    if (tasks.start[members[1:]] >= tasks.end[members[:-1]]).all():
        return {"task": members}
    is_above, is_task = categories == Category.ANNOTATION, categories <= Category.COLLECTIVE
    return {
        "annotation": members[is_above],
        "task": members[is_task],
        "detail": members[~is_above & ~is_task],
    }
