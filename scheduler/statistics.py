"""How a device is doing, in numbers and in words."""

from typing import Any

import attrs

from millstream.kernels.plans.context import KernelContext
from millstream.kernels.plans.statistics import PlanStatistics
from millstream.memory.pool.reports import MemoryStatistics
from millstream.scheduler.backends.threads import Threads, WorkerStatistics
from millstream.streams.checks import deadlock
from millstream.streams.engine.core import Gate, Node
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.work import DROPPED, QUEUED, Kind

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


def take(context: KernelContext) -> Statistics:
    engine = context.engine
    engine.check_process()  # In a forked child, a thread that is not there may hold a lock.
    executor = engine.executor
    return Statistics(
        context.pool.statistics(),
        context.plans.statistics(),
        TaskStatistics(*engine.counts()),
        executor.statistics() if isinstance(executor, Threads) else WorkerStatistics(),
        len({lane.track for lane in engine.busy_lanes()}),
    )


def describe(engine: Engine) -> str:
    engine.check_process()
    heads = engine.heads()
    lines = [line for head in heads[:_MOST_LINES] for line in _describe_strand(head)]
    if len(heads) > _MOST_LINES:
        lines.append(f"... and {len(heads) - _MOST_LINES} more streams.")
    return "\n".join(lines) or "No task is unfinished."


def _describe_strand(head: Node) -> list[str]:
    blocker = head.blocked_by()
    others = head.lane.unfinished()[1:] if head.lane.serial else []
    behind = sum(not node.is_marker for node in others)
    work = head.work
    if head.state not in (QUEUED, DROPPED):
        doing = (work is not None and work.status()) or "is running"
    elif isinstance(blocker, Gate):
        doing = f"waits its turn, with {blocker.capacity} allowed at once"
    elif blocker is None:
        doing = "waits for a worker"
    elif blocker.kind in (Kind.POOL, Kind.HOLD):
        users = [deadlock.name(dep) for dep in blocker.waits_for()]
        doing = f"waits for memory from {users[0] if users else 'an abandoned task'}"
    else:
        doing = f"waits for {deadlock.name(blocker)}"
    return [deadlock.name(head), f"    {doing}{f'; {behind} more are behind it' if behind else ''}"]
