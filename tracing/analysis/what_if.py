"""The timeline that would result if some tasks were faster or slower."""

import math
import numbers
from collections.abc import Iterator, Mapping

import attrs
import numpy as np
from numpy.typing import NDArray

from millstream.base.errors import UsageError
from millstream.tracing.analysis.hosts import step_hosts, task_hosts
from millstream.tracing.analysis.schedule import HostClock, NewTimes, reschedule
from millstream.tracing.model.columns import (
    NEVER,
    NO_INDEX,
    NO_TIME,
    Chronology,
    Column,
    Numbering,
    largest,
    lookup,
)
from millstream.tracing.model.peers import with_peer_flows
from millstream.tracing.model.timeline import (
    Category,
    Prediction,
    Reason,
    StepRange,
    Tasks,
    Timeline,
)
from millstream.tracing.model.waits import with_waits
from millstream.tracing.patterns import compile_pattern, no_task_matches


def what_if(timeline: Timeline, factors: Mapping[str, float]) -> Timeline:
    factor = _factor_of_each_task(timeline, factors)
    tasks, rows = timeline.tasks, np.flatnonzero(timeline.work())
    parts, replay = _parts_of_replays(timeline, rows)
    # A replay that matches takes its parts along. Otherwise it changes as its parts do.
    factor[parts] = np.where(factor[replay] == 1, factor[parts], factor[replay])
    old, window = tasks.end - tasks.work_start(), (timeline.start, timeline.end)
    growth = (tasks.end.clip(*window) - tasks.work_start().clip(*window)) * (factor - 1)
    growth += np.bincount(replay, growth[parts] * (factor[replay] == 1), len(tasks))
    if not np.abs(growth).sum() < NEVER // 4:
        raise UsageError(f"with {dict(factors)} the run would take decades; use smaller factors")

    schedule = reschedule(timeline, rows, (old + growth).clip(0)[rows])
    moved = _with_parts(tasks, _moved(timeline, rows, schedule), parts, replay, growth)
    later = moved.end.max(initial=NO_TIME) - tasks.end.max(initial=NO_TIME)
    earlier = timeline.prediction or Prediction({}, timeline.end - timeline.start)
    combined = {key: earlier.factors.get(key, 1) * float(factors[key]) for key in factors}
    predicted = attrs.evolve(
        timeline,
        tasks=moved,
        steps=_moved_steps(timeline, schedule.clock),
        memory=[],  # A trace doesn't say which task took or freed memory, so it can't be moved.
        end=max(timeline.end + int(later), timeline.start),
        prediction=Prediction({**earlier.factors, **combined}, earlier.recorded),
    )
    waiting = rows[tasks.ready[rows] != NO_TIME]
    predicted = with_peer_flows(with_waits(predicted, waiting, moved.issued()[waiting]))
    return predicted.noting(*_caveats(timeline))


def _caveats(timeline: Timeline) -> Iterator[str]:
    if not timeline.linked:
        yield (
            "This trace doesn't show what waited for what, so each stream was predicted by itself "
            "and the host was left as it was."
        )
    elif not timeline.has_awaits:
        yield (
            "This trace doesn't record awaits. Where the host submitted after all its tasks had "
            "ended, the prediction takes it to have awaited them."
        )


def _factor_of_each_task(timeline: Timeline, factors: Mapping[str, float]) -> NDArray[np.float64]:
    if not isinstance(factors, Mapping):
        raise UsageError(
            f'what_if takes factors by pattern, as in {{"matmul": 0.5}}, not {factors!r}'
        )
    kinds = Numbering[tuple[str, Category]]()
    kind = timeline.by_label(lambda label: kinds[label.name, label.category])
    by_kind = np.ones(len(kinds))
    listed = list(kinds)
    used = {listed[number]: number for number in np.flatnonzero(np.bincount(kind)).tolist()}
    for pattern, factor in factors.items():
        if not (isinstance(factor, numbers.Real) and 0 <= factor < math.inf):
            raise UsageError(
                f"the factor for {pattern!r} must be a number from 0 up, "
                f"such as 0.5 for twice as fast, not {factor!r}"
            )
        compiled = compile_pattern(pattern)
        search = compiled.search
        matching = [
            number
            for (name, category), number in used.items()
            if (category <= Category.PART and search(name))
            or (category <= Category.COLLECTIVE and search(category.word))
        ]
        by_kind[matching] = (by_kind[matching] * float(min(factor, NEVER))).clip(max=NEVER)
        if used and not matching:
            raise no_task_matches(compiled, used)
    return by_kind[kind]


def _parts_of_replays(timeline: Timeline, rows: Column) -> tuple[Column, Column]:
    """The rows of the kernels inside other tasks, in order, and those of the tasks."""
    tasks = timeline.tasks
    parts = np.flatnonzero(timeline.categories() == Category.PART)
    if not len(parts):
        return parts, parts
    parts = parts[np.lexsort((tasks.start[parts], tasks.lane[parts]))]
    began = Chronology(rows, tasks.lane[rows], tasks.start[rows])
    replay = began.latest(tasks.lane[parts], tasks.start[parts])
    return parts[replay != NO_INDEX], replay[replay != NO_INDEX]


def _moved(timeline: Timeline, rows: Column, schedule: NewTimes) -> Tasks:
    """The work at its new times. Other slices move with their host, or with their device's work."""
    tasks, rank = timeline.tasks, timeline.task_ranks()
    host, clock = task_hosts(timeline), schedule.clock
    start, end, joined = tasks.start.copy(), tasks.end.copy(), tasks.joined.copy()
    start[rows], end[rows] = schedule.start, schedule.end
    joined[rows] = np.where(joined[rows] == NO_TIME, NO_TIME, schedule.work_start)

    on_host = np.flatnonzero(timeline.categories() >= Category.HOST)
    start[on_host] = clock.moved(host[on_host], start[on_host])
    end[on_host] = clock.moved(host[on_host], end[on_host])
    stalls = timeline.rows_of(Category.STALL)
    end[stalls] = start[stalls] + tasks.end[stalls] - tasks.start[stalls]
    others = np.flatnonzero(np.isin(timeline.categories(), [Category.WAIT, Category.ANNOTATION]))
    if len(others):
        backwards = Chronology(rows, rank[rows], -tasks.start[rows])
        first = backwards.latest(rank[others], -start[others])  # The first to start inside it.
        last = Chronology(rows, rank[rows], tasks.end[rows]).latest(rank[others], end[others])
        end_shift = lookup(end - tasks.end, last, 0)
        start_shift = np.where(first == NO_INDEX, end_shift, (start - tasks.start)[first])
        start[others] += start_shift
        end[others] += end_shift

    end = end.clip(0)
    start = start.clip(0, end)
    submitted = np.minimum(clock.moved(host, tasks.submitted), start)
    # `with_waits` works the rest out, but needs to know how long each slow launch took.
    launch = tasks.ready - tasks.submitted
    ready = np.where(tasks.reason == Reason.HOST, submitted + launch, tasks.ready)
    head = np.where(tasks.head == NO_TIME, NO_TIME, tasks.head + start - tasks.start)
    # An item waits as long as it did for its batch to fill, and then runs when that does.
    taken = tasks.batch != NO_INDEX
    start[taken], end[taken] = start[tasks.batch[taken]], end[tasks.batch[taken]]
    items = timeline.rows_of(Category.ITEM)
    submitted[items] = head[items] = np.minimum(submitted[items], start[items])
    ready[items] = np.minimum(submitted[items] + launch[items], start[items])
    batches = tasks.batch[taken]
    submitted[batches] = largest(len(tasks), batches, ready[taken])[batches]
    return attrs.evolve(
        tasks, submitted=submitted, head=head, ready=ready, start=start, joined=joined, end=end
    )


def _with_parts(
    old: Tasks, new: Tasks, parts: Column, replay: Column, growth: NDArray[np.float64]
) -> Tasks:
    """Each part moves with its replay, and by as much as the parts before it have grown."""
    grown = np.rint(growth[parts]).astype(np.int64)
    before = np.cumsum(grown) - grown
    _, first, number = np.unique(replay, return_index=True, return_inverse=True)
    shift = (new.start[replay] - old.start[replay]) + before - before[first][number]
    start, end = new.start.copy(), new.end.copy()
    start[parts] = (old.start[parts] + shift).clip(new.start[replay], new.end[replay])
    end[parts] = (old.end[parts] + shift + grown).clip(start[parts], new.end[replay])
    return attrs.evolve(new, start=start, end=end)


def _moved_steps(timeline: Timeline, clock: HostClock) -> list[StepRange]:
    _, *times = timeline.step_columns()
    host = step_hosts(timeline)
    opened, closed = (clock.moved(host, time).tolist() for time in times)
    moved = zip(timeline.steps, opened, closed, strict=True)
    return [StepRange(step.name, step.rank, *times) for step, *times in moved]
