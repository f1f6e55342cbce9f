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
    SeriesSummary,
    StallSummary,
    StepSummary,
    TaskInfo,
)
from millstream.tracing.model.kernel_names import told_apart
from millstream.tracing.text import (
    by_reason,
    cause_named,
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
_FRAMES_SHOWN = 12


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
        yield list(_series(rank.series))
        for series in rank.series:
            if series.slowest in standing_out:
                yield list(_beside_typical(series, rank.steps))
        yield list(_steps(rank.steps, standing_out))
        yield list(_stalls(rank.stalls))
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


def _series(series: Sequence[SeriesSummary]) -> Iterator[str]:
    rows = [["steps", "count", "median", "p99", "max"]]
    for each in series[:_STEPS_SHOWN]:
        times = map(duration, (each.median_us, each.p99_us, each.max_us))
        rows.append([shortened(each.name, 40), f"{each.count:,}", *times])
    yield from table(rows, "<>>>>") if series else ()
    yield from _more(len(series) - _STEPS_SHOWN, "other kind")


def _beside_typical(series: SeriesSummary, steps: Sequence[StepSummary]) -> Iterator[str]:
    by_id = {step.id: step for step in steps}
    slowest, typical = by_id[series.slowest], by_id[series.typical]
    rows = [["time spent on", shortened(slowest.name, 40), "the median step"]]
    for cause in {**slowest.causes_us, **typical.causes_us}:
        times = (step.causes_us.get(cause, 0) for step in (slowest, typical))
        rows.append([cause_named(cause), *map(duration, times)])
    rows.append(["in all", duration(slowest.pace_us), duration(typical.pace_us)])
    return table(rows, "<>>")


def _steps(steps: Sequence[StepSummary], standing_out: set[int | None]) -> Iterator[str]:
    if not steps:
        return
    longest = heapq.nlargest(
        _STEPS_SHOWN, steps, lambda step: math.inf if step.id in standing_out else step.pace_us
    )
    longest.sort(key=lambda step: step.start_us)
    columns = {
        "step": [shortened(step.name, 40) for step in longest],
        "": ["*" if step.id in standing_out else "" for step in longest],
        "took": [">" * step.partial + duration(step.duration_us) for step in longest],
        "pace": [duration(step.pace_us) for step in longest],
        "tasks": [f"{step.tasks:,}" for step in longest],
        "busy": [duration(step.busy_us) for step in longest],
        "compute": [duration(step.compute_us) for step in longest],
        "exposed comm": [duration(step.exposed_communication_us) for step in longest],
        "idle": [duration(step.idle_us) for step in longest],
        "waits": [by_reason(_waits(step)) for step in longest],
    }
    if all(step.pace_us == step.duration_us for step in longest):
        del columns["pace"]
    if not any(step.communication_us for step in longest):
        del columns["exposed comm"]
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    yield from table(rows, f"<<{'>' * (len(columns) - 3)}<")
    yield from _more(len(steps) - _STEPS_SHOWN, "shorter step")


def _waits(step: StepSummary) -> dict[str, float]:
    return {why: us for why, us in step.causes_us.items() if why not in ("work", "communication")}


def _stalls(lines: Sequence[StallSummary]) -> Iterator[str]:
    if not lines:
        return
    rows = [["loop blocked", "stalls", "longest", "by"]]
    for line in lines[:_STEPS_SHOWN]:
        held_by = ": ".join(filter(None, [line.note, shortened(line.source, 96)]))
        rows.append([duration(line.total_us), f"{line.stalls:,}", duration(line.max_us), held_by])
    yield from table(rows, ">>><")
    yield from _more(len(lines) - _STEPS_SHOWN, "other line")
    if stack := max(lines, key=lambda line: line.max_us).stack:
        yield "  The stack of the longest, with the innermost call last:"
        yield from (f"    {shortened(frame, 120)}" for frame in stack[-_FRAMES_SHOWN:])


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
