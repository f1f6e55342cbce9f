"""What a trace tells Python. Times are microseconds from its beginning, as in its JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class TaskInfo:
    """One task. A time is None if it has not come, or if the profiler didn't record it."""

    id: int
    name: str
    category: str  # "kernel", "function", "copy" or "collective".
    rank: int
    device: str
    stream: str
    state: str  # "ok", "failed", "skipped", "cancelled", "running" or "queued".
    submitted_us: float | None
    ready_us: float | None
    start_us: float | None
    end_us: float | None
    waits_us: Mapping[str, float]  # By reason, from when it was first in its stream.
    after: Mapping[int, str]  # The ids of tasks on other streams that it follows, and why.
    shapes: str
    source: str
    span: str
    error: str


@attrs.frozen(kw_only=True)
class StreamSummary:
    name: str
    device: str
    tasks: int
    failed: int
    unfinished: int
    busy_us: float
    idle_us: float
    idle_by_reason_us: Mapping[str, float]


@attrs.frozen(kw_only=True)
class RankSummary:
    rank: int
    overlap_pct: float | None  # Of communication time. None without communication.
    compute_us: float
    communication_us: float
    kept_waiting_us: float | None  # How long its peers waited for it, added up.
    streams: Sequence[StreamSummary]


@attrs.frozen(kw_only=True)
class KernelSummary:
    name: str
    tasks: int
    total_us: float


@attrs.frozen(kw_only=True)
class CriticalPath:
    tasks: int
    work_us: float
    gaps_us: Mapping[str, float]  # By reason.
    top_kernels: Sequence[KernelSummary]


@attrs.frozen(kw_only=True)
class Summary:
    """A figure is None where the trace lacks what it needs, and `notes` then says what."""

    start_us: float
    duration_us: float
    ranks: Sequence[RankSummary]
    top_kernels: Sequence[KernelSummary]
    critical_path: CriticalPath | None
    straggler: int | None  # The rank that kept the others waiting longest.
    unfinished: Sequence[TaskInfo]  # Those at the heads of their streams, up to 20.
    notes: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        """What `millstream summary --json` prints."""
        return attrs.asdict(self)

    def __str__(self) -> str:
        from millstream.tracing.analysis.report import report

        return report(self)
