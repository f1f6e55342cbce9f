"""How streams and ranks spent the window."""

from typing import NamedTuple

import numpy as np

from millstream.tracing.analysis.coverage import Coverage
from millstream.tracing.model.columns import NO_TIME, Column, Mask, largest, total
from millstream.tracing.model.timeline import Category, Reason, Timeline


def busy_and_idle(timeline: Timeline) -> tuple[Column, dict[Reason, Column]]:
    """Each lane's busy time, and its idle time by reason. Together they fill the window."""
    tasks, is_task = timeline.tasks, timeline.stream_tasks()
    coverage = Coverage(len(timeline.lanes), timeline.start, timeline.end)

    def cover(which: Mask, start: Column, end: Column) -> Column:
        return coverage.add(tasks.lane[which], start[which], end[which])

    busy = cover(is_task, tasks.work_start(), tasks.end)
    idle = dict.fromkeys(Reason, np.zeros_like(busy))
    idle[Reason.PEERS] = cover(is_task & (tasks.joined != NO_TIME), tasks.start, tasks.joined)

    # A task that never became ready waited until the end, where it is drawn.
    ready = np.where(tasks.ready == NO_TIME, tasks.start, tasks.ready)
    blocked = is_task & (tasks.head != NO_TIME) & (ready > tasks.head)
    for reason in (Reason.PEERS, Reason.DATA, Reason.EVENT, Reason.POOL):
        idle[reason] = idle[reason] + cover(blocked & (tasks.reason == reason), tasks.head, ready)
    idle[Reason.EVENT] += cover(timeline.categories() == Category.WAIT, tasks.start, tasks.end)

    # Between ready and started, our own tasks lack only a worker. Of others', we can't tell.
    foreign = timeline.is_foreign()
    idle[Reason.WORKER] = cover(is_task & ~foreign, ready, tasks.start)
    launched = is_task & (tasks.submitted != NO_TIME)
    knows_launches = np.bincount(tasks.lane[launched], minlength=len(busy)) > 0
    explainable = is_task & (tasks.head != NO_TIME) & knows_launches[tasks.lane]
    in_launch = tasks.reason == Reason.HOST
    unknown = cover(explainable, np.where(in_launch, ready, tasks.head), tasks.start)

    rest = timeline.end - timeline.start - busy - unknown - sum(idle.values())
    idle[Reason.HOST] = np.where(knows_launches, rest, 0)
    idle[Reason.UNKNOWN] = unknown + np.where(knows_launches, 0, rest)
    return busy, idle


class Overlap(NamedTuple):
    compute: int
    communication: int
    both: int


def compute_by_device(timeline: Timeline) -> tuple[Coverage, Column]:
    """When each of `task_devices` ran a kernel or a function, and for how long in all."""
    tasks, device = timeline.tasks, timeline.task_devices()
    computes = timeline.categories() <= Category.FUNCTION
    coverage = Coverage(len(timeline.lanes), timeline.start, timeline.end)
    return coverage, coverage.add(device[computes], tasks.start[computes], tasks.end[computes])


def overlap_by_rank(timeline: Timeline, computing: Coverage, compute: Column) -> dict[int, Overlap]:
    """Taken on each device and then added up, since one's compute hides no other's traffic."""
    tasks, device, count = timeline.tasks, timeline.task_devices(), len(timeline.lanes)
    talks = timeline.categories() == Category.COLLECTIVE
    talking = Coverage(count, timeline.start, timeline.end)
    communication = talking.add(device[talks], tasks.start[talks], tasks.end[talks])
    intervals = talking.intervals()
    both = total(count, intervals[0], computing.within(*intervals))
    figures = np.stack([compute, communication, both], axis=1)
    ranks = largest(count, device, timeline.task_ranks())
    return {rank: Overlap(*figures[ranks == rank].sum(0).tolist()) for rank in timeline.ranks}
