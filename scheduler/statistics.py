"""How a device is doing, in numbers and in words."""

import os
from typing import Any

import attrs

from millstream.kernels.plans import PlanCache, PlanStatistics
from millstream.memory.pool import MemoryStatistics, Pool
from millstream.scheduler.threads import Threads, WorkerStatistics
from millstream.streams import deadlock
from millstream.streams.core import Core
from millstream.streams.node import Gate, Lane, Node
from millstream.streams.work import HOLD, POOL

_MOST_LINES = 40


@attrs.frozen
class TaskStatistics:
    """Counts since the device opened. All but `unfinished` only ever rise."""

    submitted: int
    unfinished: int
    succeeded: int
    failed: int
    skipped: int
    cancelled: int


@attrs.frozen
class Statistics:
    """What `device.statistics()` returns."""

    memory: MemoryStatistics
    plans: PlanStatistics
    tasks: TaskStatistics
    workers: WorkerStatistics
    busy_streams: int

    def as_dict(self) -> dict[str, Any]:
        """Nested dicts of ints, ready for JSON."""
        return attrs.asdict(self)


def take(core: Core, pool: Pool, plans: PlanCache) -> Statistics:
    if os.getpid() != core.pid:  # The pool's lock may be held by a thread that is not here.
        core.check_thread()
    # Successes are what is left over, to spare launches a counter. Read in this order, a task that
    # is changing state can only make them too few.
    submitted, unfinished = core.submitted, core.queued
    endings = dict(core.endings)
    core.succeeded = max(core.succeeded, submitted - unfinished - sum(endings.values()))
    tasks = TaskStatistics(
        submitted,
        unfinished,
        succeeded=core.succeeded,
        failed=endings["failed"],
        skipped=endings["skipped"],
        cancelled=endings["cancelled"],
    )
    executor = core.executor
    workers = executor.statistics() if isinstance(executor, Threads) else WorkerStatistics()
    lasts = (lane.last() for lane in list(core.busy))
    busy = len({last.track for last in lasts if last is not None and not last.done})
    return Statistics(pool.statistics(), plans.statistics(), tasks, workers, busy)


def describe(core: Core) -> str:
    heads = [(nodes, lane) for lane in list(core.busy) if (nodes := lane.unfinished())]
    heads.sort(key=lambda entry: entry[0][0].id)
    lines = [line for nodes, lane in heads[:_MOST_LINES] for line in _describe_lane(lane, nodes)]
    if len(heads) > _MOST_LINES:
        lines.append(f"... and {len(heads) - _MOST_LINES} more streams.")
    return "\n".join(lines) or "No task is unfinished."


def _describe_lane(lane: Lane, nodes: list[Node]) -> list[str]:
    head, blocker = nodes[0], lane.blocker
    behind = sum(not node.is_marker for node in nodes[1:])
    work = head.work
    if head.state != "queued":
        doing = (work is not None and work.status()) or "is running"
    elif isinstance(blocker, Gate):
        doing = f"waits its turn, with {blocker.capacity} allowed at once"
    elif blocker is None:
        doing = "waits for a worker"
    elif blocker.label is POOL or blocker.label is HOLD:
        users = [deadlock.name(dep) for dep in blocker.deps if not dep.done]
        doing = f"waits for memory from {users[0] if users else 'an abandoned task'}"
    else:
        doing = f"waits for {deadlock.name(blocker)}"
    return [deadlock.name(head), f"    {doing}{f'; {behind} more are behind it' if behind else ''}"]
