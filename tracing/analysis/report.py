"""A trace's summary, as data and as text for the terminal."""

import heapq
import math
from collections.abc import Iterator, Sequence

import attrs

from millstream.tracing.analysis.results import (
    CriticalPath,
    Finding,
    KernelSummary,
    RankSummary,
    Report,
    StepSummary,
    TaskInfo,
)
from millstream.tracing.model.kernel_names import told_apart
from millstream.tracing.text import (
    by_reason,
    counted,
    duration,
    paragraphs,
    printable,
    ranks_named,
    shortened,
    table,
)

_LANES_SHOWN = 40
_STEPS_SHOWN = 12


@attrs.frozen(kw_only=True)
class Summary(Report):
    """A figure is None where the trace lacks what it needs, and `notes` then says what."""

    start_us: float
    duration_us: float
    findings: Sequence[Finding]  # The gravest first.
    ranks: Sequence[RankSummary]
    top_kernels: Sequence[KernelSummary]
    top_ops: Sequence[KernelSummary]
    top_lines: Sequence[KernelSummary]
    critical_path: CriticalPath | None
    straggler: int | None  # The rank that kept the others waiting longest.
    unfinished: Sequence[TaskInfo]  # Those at the heads of their streams, up to 20.
    notes: Sequence[str]

    def __str__(self) -> str:
        return paragraphs(_sections(self))


def _sections(summary: Summary) -> Iterator[Sequence[str]]:
    yield [_heading(summary)]
    yield [printable(finding.text) for finding in summary.findings]
    standing_out = {finding.step for finding in summary.findings if finding.kind == "slow_step"}
    for rank in summary.ranks:
        if rank.streams or rank.threads:
            lanes = _streams if rank.streams else _threads
            yield [_rank_heading(rank), *lanes(rank, summary.duration_us)]
            yield list(_steps(rank.steps, standing_out))
    if summary.unfinished:
        yield ["Unfinished", *map(_unfinished, summary.unfinished)]
    # Our own kernels are their own ops, and the work of a host is nothing but ops.
    has_streams = any(rank.streams for rank in summary.ranks)
    if has_streams:
        yield _top("Top kernels", summary.top_kernels)
    if not has_streams or summary.top_ops != summary.top_kernels:
        yield _top("Top ops", summary.top_ops)
    yield _top("Top lines", summary.top_lines)
    if path := summary.critical_path:
        yield _top(_path_heading(path), path.top_kernels[:5])
    yield [f"Note: {printable(note)}" for note in summary.notes]


def _heading(summary: Summary) -> str:
    tasks = sum(stream.tasks for rank in summary.ranks for stream in rank.streams)
    threads = [thread for rank in summary.ranks for thread in rank.threads]
    what = counted(tasks, "task")
    if threads and not tasks:
        slices = counted(sum(thread.slices for thread in threads), "slice")
        what = f"{slices} on {counted(len(threads), 'host thread')}"
    return f"{what} in {duration(summary.duration_us)}"


def _rank_heading(rank: RankSummary) -> str:
    heading = f"Rank {rank.rank}"
    if rank.streams or rank.compute_us or rank.communication_us:
        heading += f": compute {duration(rank.compute_us)}"
    if rank.overlap_pct is not None:
        heading += f", communication {duration(rank.communication_us)}"
        heading += f", {rank.overlap_pct:.1f}% of it overlapped"
        heading += f" and {duration(rank.exposed_communication_us)} exposed"
    return heading


def _streams(rank: RankSummary, window_us: float) -> Iterator[str]:
    streams = rank.streams
    if len(streams) > _LANES_SHOWN:
        streams = sorted(streams, key=lambda stream: -stream.busy_us)[:_LANES_SHOWN]
    several_devices = len({stream.device for stream in streams}) > 1
    rows = [("stream", "tasks", "busy", "", "idle", "why idle")]
    for stream in streams:
        name = f"{stream.device}: {stream.name}" if several_devices else stream.name
        trouble = {"failed": stream.failed, "unfinished": stream.unfinished}
        counts = "".join(f" ({count:,} {word})" for word, count in trouble.items() if count)
        busy = duration(stream.busy_us), _share(stream.busy_us, window_us)
        idle = duration(stream.idle_us), by_reason(stream.idle_by_reason_us)
        rows.append((shortened(name), f"{stream.tasks:,}{counts}", *busy, *idle))
    yield from table(rows, "<>>>><")
    yield from _more(len(rank.streams) - len(streams), "less busy stream")


def _threads(rank: RankSummary, window_us: float) -> Iterator[str]:
    threads = sorted(rank.threads, key=lambda thread: -thread.busy_us)[:_LANES_SHOWN]
    several_processes = len({thread.process for thread in threads}) > 1
    rows = [("thread", "slices", "busy", "")]
    for thread in threads:
        name = f"{thread.process}: {thread.name}" if several_processes else thread.name
        busy = duration(thread.busy_us), _share(thread.busy_us, window_us)
        rows.append((shortened(name), f"{thread.slices:,}", *busy))
    yield from table(rows, "<>>>")
    yield from _more(len(rank.threads) - len(threads), "less busy thread")


def _steps(steps: Sequence[StepSummary], standing_out: set[int | None]) -> Iterator[str]:
    if not steps:
        return
    longest = heapq.nlargest(
        _STEPS_SHOWN, steps, lambda step: math.inf if step.id in standing_out else step.duration_us
    )
    rows = [["step", "", "took", "tasks", "busy", "compute", "exposed comm", "idle", "why idle"]]
    for step in sorted(longest, key=lambda step: step.start_us):
        name = shortened(step.name, 40), "*" if step.id in standing_out else ""
        times = step.busy_us, step.compute_us, step.exposed_communication_us, step.idle_us
        figures = duration(step.duration_us), f"{step.tasks:,}", *map(duration, times)
        rows.append([*name, *figures, by_reason(step.idle_by_reason_us)])
    yield from table(rows, "<<>>>>>><")
    yield from _more(len(steps) - _STEPS_SHOWN, "shorter step")


def _more(count: int, noun: str) -> list[str]:
    return [f"  and {counted(count, noun)}, which --json lists"] if count > 0 else []


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else ""


def _unfinished(task: TaskInfo) -> str:
    line = f"  rank {task.rank}, {shortened(task.stream)}: {shortened(task.name)} is {task.state}"
    if task.missing_ranks:
        line += f", and waits for {ranks_named(task.missing_ranks)}"
    if task.waits_us:
        line += f"; waits: {by_reason(task.waits_us)}"
    return f"{line}\n    {printable(task.source)}" if task.source else line


def _path_heading(path: CriticalPath) -> str:
    tasks = counted(path.tasks, "task")
    if path.inferred:
        tasks += f" ({counted(path.inferred, 'link')} inferred)"
    parts = tasks, f"work {duration(path.work_us)}", by_reason(path.gaps_us)
    return f"Critical path: {', '.join(filter(None, parts))}"


def _top(heading: str, groups: Sequence[KernelSummary]) -> list[str]:
    names = told_apart([each.name for each in groups])
    rows = [
        (duration(each.total_us), counted(each.tasks, "task"), name)
        for each, name in zip(groups, names, strict=True)
    ]
    return [heading, *table(rows, ">><")] if rows else []
