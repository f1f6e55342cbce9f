"""Single tasks, as Python is given them."""

import collections
from collections.abc import Iterator

import attrs
import numpy as np

from millstream.tracing.analysis.critical import Path
from millstream.tracing.analysis.results import ItemInfo, TaskInfo, by_word
from millstream.tracing.model.columns import NO_INDEX, NO_TIME, Column
from millstream.tracing.model.kernel_names import without_noise
from millstream.tracing.model.peers import missing_ranks
from millstream.tracing.model.timeline import Reason, SliceState, Timeline
from millstream.tracing.text import shortened


def task_named(timeline: Timeline, row: int) -> str:
    """As in "matmul on compute"."""
    tasks = timeline.tasks
    name, lane = timeline.label_of(row).name, timeline.lanes[tasks.lane[row]]
    return f"{shortened(without_noise(name), 48)} on {shortened(lane.name, 32)}"


def describe_path(timeline: Timeline, path: Path) -> list[TaskInfo]:
    """The path's tasks. One whose link to the task before is inferred has that in `inferred`."""
    chain = list(describe_tasks(timeline, path.rows))
    for place in np.flatnonzero(path.inferred).tolist():
        task, before = chain[place], chain[place - 1]
        if before.id not in task.inferred:
            chain[place] = attrs.evolve(task, inferred=[*task.inferred, before.id])
    return chain


def describe_tasks(timeline: Timeline, rows: Column) -> Iterator[TaskInfo]:
    def microseconds(time: int) -> float | None:
        return None if time == NO_TIME else time / 1000

    after: dict[int, dict[int, str]] = collections.defaultdict(dict)
    flows = timeline.flows[np.isin(timeline.flows.target, rows)]
    inferred = collections.defaultdict(list)
    for source, target, why, is_inferred in zip(*flows.lists(), strict=True):
        after[target][source] = Reason(why).word
        if is_inferred:
            inferred[target].append(source)
    missing, items = missing_ranks(timeline), _items(timeline, rows)

    chosen = timeline.tasks[rows]
    columns = (rows.tolist(), chosen.never_started().tolist(), *chosen.lists())
    for row, never_started, *fields in zip(*columns, strict=True):
        lane_number, label_number, state, reason, _, step, span, _, _, *times = fields
        submitted, head, ready, start, joined, end = times
        lane, label = timeline.lanes[lane_number], timeline.labels[label_number]
        waits = collections.Counter[Reason]()
        if head != NO_TIME:
            released = start if ready == NO_TIME else ready
            waits[Reason(reason)] += released - head
            waits[Reason.UNKNOWN if lane.foreign else Reason.WORKER] += start - released
        waits[Reason.PEERS] += max(joined - start, 0)
        waits_us = by_word(waits)
        if head != NO_TIME and ready == NO_TIME:
            waits_us.setdefault(Reason(reason).word, 0.0)  # It has only just begun to wait.
        yield TaskInfo(
            id=row,
            name=label.name,
            category=label.category.word,
            rank=lane.rank,
            device=lane.device,
            stream=lane.name,
            state=SliceState(state).word,
            submitted_us=microseconds(submitted),
            ready_us=microseconds(ready),
            start_us=None if never_started else start / 1000,
            end_us=None if state in (SliceState.QUEUED, SliceState.RUNNING) else end / 1000,
            waits_us=waits_us,
            after=after.get(row, {}),
            inferred=inferred.get(row, []),
            missing_ranks=missing.get(row, []),
            shapes=label.shapes,
            source=label.source,
            span=timeline.span_at(span).text,
            step=_step_name(timeline, step),
            error=label.error,
            items=items.get(row, []),
        )


def _items(timeline: Timeline, batches: Column) -> dict[int, list[ItemInfo]]:
    items = collections.defaultdict(list)
    own = timeline.tasks[np.isin(timeline.tasks.batch, batches)]
    columns = (own.batch, own.span, own.step, own.state, own.label)
    for batch, span, step, state, label in zip(*(it.tolist() for it in columns), strict=True):
        items[batch].append(
            ItemInfo(
                span=timeline.span_at(span).text,
                step=_step_name(timeline, step),
                state=SliceState(state).word,
                error=timeline.labels[label].error,
            )
        )
    return items


def _step_name(timeline: Timeline, step: int) -> str:
    return "" if step == NO_INDEX else timeline.steps[step].name
