"""What a trace tells Python. Times are microseconds from its beginning, as in its JSON."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

from millstream.tracing.model.timeline import Reason


class Report:
    """A result that a command prints, as text or as JSON."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        import msgspec  # A program that only records needn't load it.

        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain


@attrs.frozen(kw_only=True)
class ItemInfo:
    """One item of a batch."""

    span: str  # This and the step are its caller's.
    step: str
    state: str  # "ok", "failed", "cancelled" or "running".
    error: str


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
    inferred: Sequence[int]  # The ids of tasks that it follows only by the evidence of timing.
    missing_ranks: Sequence[int]  # Those that never came to this collective.
    shapes: str
    source: str
    span: str
    step: str
    error: str
    items: Sequence[ItemInfo]  # Those of a batch, in order. Any other task has none.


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
class ThreadSummary:
    name: str
    process: str
    slices: int
    busy_us: float


@attrs.frozen
class StepSummary:
    """A step, and the work that it launched."""

    id: int
    name: str
    tasks: int
    start_us: float
    duration_us: float  # Until it was closed and its work was done. It is `busy_us` and `idle_us`.
    # The part of that by which it is compared: all of it, unless the host ran ahead or prefetched.
    pace_start_us: float
    pace_us: float
    busy_us: float
    compute_us: float
    communication_us: float
    exposed_communication_us: float
    idle_us: float
    idle_by_reason_us: Mapping[str, float]
    causes_us: Mapping[str, float]  # They add up to `pace_us`.
    partial: bool  # It is not over, or the trace's window cuts it.


@attrs.frozen(kw_only=True)
class SeriesSummary:
    """Steps whose names differ only in their numbers. Its times are those of their pace."""

    name: str
    count: int
    median_us: float
    p99_us: float
    max_us: float
    typical: int  # The id of the median step.
    slowest: int
    steps: Sequence[int]  # The ids of them all, from the quickest.


@attrs.frozen(kw_only=True)
class StallSummary:
    """The stalls of an event loop at one line."""

    source: str  # Empty if no line is known.
    note: str  # Set if the loop was in no code of its own, as when it waited for the GIL.
    stalls: int
    total_us: float
    max_us: float
    longest: int  # That stall's id.
    stack: Sequence[str]  # Its stack, from the outermost frame.


@attrs.frozen(kw_only=True)
class RankSummary:
    rank: int
    overlap_pct: float | None  # Of communication time. None without communication.
    compute_us: float
    communication_us: float
    exposed_communication_us: float  # With no compute on the same device.
    kept_waiting_us: float | None  # How long its peers waited for it, added up.
    streams: Sequence[StreamSummary]
    threads: Sequence[ThreadSummary]  # The host's, if the rank has no streams.
    steps: Sequence[StepSummary]
    series: Sequence[SeriesSummary]
    stalls: Sequence[StallSummary]


@attrs.frozen(kw_only=True)
class KernelSummary:
    """The work of one kernel, or all that one op or line launched."""

    name: str
    tasks: int
    total_us: float


@attrs.frozen(kw_only=True)
class CriticalPath:
    tasks: int
    inferred: int  # How many of the links between them the trace doesn't record.
    work_us: float
    gaps_us: Mapping[str, float]  # By reason.
    top_kernels: Sequence[KernelSummary]


@attrs.frozen(kw_only=True)
class Finding:
    """One sentence about what matters most, and what it is about."""

    kind: Literal[
        "what_if",
        "hang",
        "failure",
        "straggler",
        "loop_blocked",
        "slow_step",
        "steps",
        "slow_launch",
    ]
    text: str
    rank: int | None = None
    task: int | None = None  # A task's id.
    step: int | None = None  # A step's id.
    stall: int | None = None  # A stall's id.


def by_word(times: Mapping[Reason, int]) -> dict[str, float]:
    """Nanoseconds by reason, as the results give them."""
    return {reason.word: time / 1000 for reason, time in times.items() if time > 0}
