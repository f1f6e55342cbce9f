"""How streams and ranks spent the window."""

from typing import NamedTuple

import numpy as np

from millstream.tracing.analysis.coverage import Coverage
from millstream.tracing.timeline import (
    NO_TIME,
    Category,
    Column,
    Mask,
    Numbering,
    Reason,
    Tasks,
    Timeline,
)


def work_start(tasks: Tasks) -> Column:
    """When each task began to work: a collective first waits for its peers."""
    return np.maximum(tasks.start, tasks.joined)


def busy_and_idle(timeline: Timeline) -> tuple[Column, dict[Reason, Column]]:
    """Each lane's busy time, and its idle time by reason. Together they fill the window."""
    tasks, is_task = timeline.tasks, timeline.stream_tasks()
    coverage = Coverage(len(timeline.lanes), timeline.start, timeline.end)

    def cover(which: Mask, start: Column, end: Column) -> Column:
        return coverage.add(tasks.lane[which], start[which], end[which])

    busy = cover(is_task, work_start(tasks), tasks.end)
    idle = dict.fromkeys(Reason, np.zeros_like(busy))
    idle[Reason.PEERS] = cover(is_task & (tasks.joined != NO_TIME), tasks.start, tasks.joined)

    # A task that never became ready waited until the end, where it is drawn.
    ready = np.where(tasks.ready == NO_TIME, tasks.start, tasks.ready)
    blocked = is_task & (tasks.head != NO_TIME) & (ready > tasks.head)
    for reason in (Reason.PEERS, Reason.DATA, Reason.EVENT, Reason.POOL):
        idle[reason] = idle[reason] + cover(blocked & (tasks.reason == reason), tasks.head, ready)
    idle[Reason.EVENT] += cover(timeline.categories() == Category.WAIT, tasks.start, tasks.end)

    # Between ready and started, our own tasks lack only a worker. Of others', we can't tell.
    foreign = timeline.by_lane(lambda lane: lane.foreign) == 1
    idle[Reason.WORKER] = cover(is_task & ~foreign, ready, tasks.start)
    launched = is_task & (tasks.submitted != NO_TIME)
    knows_launches = np.bincount(tasks.lane[launched], minlength=len(busy)) > 0
    explainable = is_task & (tasks.head != NO_TIME) & knows_launches[tasks.lane]
    unknown = cover(explainable, tasks.head, tasks.start)

    rest = timeline.end - timeline.start - busy - unknown - sum(idle.values())
    idle[Reason.HOST] = np.where(knows_launches, rest, 0)
    idle[Reason.UNKNOWN] = unknown + np.where(knows_launches, 0, rest)
    return busy, idle


class Overlap(NamedTuple):
    compute: int
    communication: int
    both: int


def overlap_by_rank(timeline: Timeline) -> dict[int, Overlap]:
    """Taken on each device and then added up, since one's compute hides no other's traffic."""
    tasks, categories = timeline.tasks, timeline.categories()
    devices = Numbering[tuple[int, str]]()
    device = timeline.by_lane(lambda lane: devices[lane.rank, lane.device])

    def cover(coverage: Coverage, which: Mask) -> Column:
        return coverage.add(device[which], tasks.start[which], tasks.end[which])

    together, alone = (Coverage(len(devices), timeline.start, timeline.end) for _ in range(2))
    compute = cover(together, categories <= Category.FUNCTION)
    exposed = cover(together, categories == Category.COLLECTIVE)
    communication = cover(alone, categories == Category.COLLECTIVE)
    figures = np.stack([compute, communication, communication - exposed], axis=1)
    ranks = np.array([rank for rank, _ in devices])
    return {rank: Overlap(*figures[ranks == rank].sum(0).tolist()) for rank in timeline.ranks}
