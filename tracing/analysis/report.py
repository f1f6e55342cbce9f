"""A summary as text for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from millstream.tracing.text import printable

if TYPE_CHECKING:
    from millstream.tracing.analysis.results import KernelSummary, RankSummary, Summary, TaskInfo

_NAME_WIDTH = 72
_STREAMS_SHOWN = 40
_REASONS = {"worker": "no free worker", "host": "nothing submitted"}


def report(summary: "Summary") -> str:
    tasks = sum(stream.tasks for rank in summary.ranks for stream in rank.streams)
    sections = [[f"{_counted(tasks, 'task')} in {_duration(summary.duration_us)}"]]
    sections += [list(_rank(rank, summary)) for rank in summary.ranks if rank.streams]
    if summary.unfinished:
        sections.append(["Unfinished", *map(_unfinished, summary.unfinished)])
    if summary.top_kernels:
        sections.append(["Top kernels", *_kernels(summary.top_kernels)])
    if path := summary.critical_path:
        heading = f"Critical path: {_counted(path.tasks, 'task')}, work {_duration(path.work_us)}"
        gaps = _by_reason(path.gaps_us)
        sections.append([f"{heading}, {gaps}" if gaps else heading])
        sections[-1] += _kernels(path.top_kernels[:5])
    for rank in summary.ranks:
        if rank.rank == summary.straggler:
            waited = _duration(rank.kept_waiting_us or 0)
            sections.append([f"Rank {rank.rank} kept the others waiting longest: {waited} in all."])
    if summary.notes:
        sections.append([f"Note: {printable(note)}" for note in summary.notes])
    return "\n\n".join("\n".join(lines) for lines in sections)


def _rank(rank: "RankSummary", summary: "Summary") -> Iterator[str]:
    heading = f"Rank {rank.rank}: compute {_duration(rank.compute_us)}"
    if rank.overlap_pct is not None:
        heading += f", communication {_duration(rank.communication_us)}"
        heading += f", {rank.overlap_pct:.1f}% of it overlapped"
    yield heading
    streams = rank.streams
    if len(streams) > _STREAMS_SHOWN:
        streams = sorted(streams, key=lambda stream: -stream.busy_us)[:_STREAMS_SHOWN]
    several_devices = len({stream.device for stream in streams}) > 1
    rows = [("stream", "tasks", "busy", "", "idle", "why idle")]
    for stream in streams:
        name = f"{stream.device}: {stream.name}" if several_devices else stream.name
        trouble = {"failed": stream.failed, "unfinished": stream.unfinished}
        counts = "".join(f" ({count:,} {word})" for word, count in trouble.items() if count)
        share = f"{stream.busy_us / summary.duration_us:.0%}" if summary.duration_us else ""
        times = _duration(stream.busy_us), share, _duration(stream.idle_us)
        reasons = _by_reason(stream.idle_by_reason_us)
        rows.append((_name(name), f"{stream.tasks:,}{counts}", *times, reasons))
    yield from _table(rows, "<>>>><")
    if len(streams) < len(rank.streams):
        yield f"  and {len(rank.streams) - len(streams):,} less busy streams, which --json lists"


def _unfinished(task: "TaskInfo") -> str:
    line = f"  rank {task.rank}, {_name(task.stream)}: {_name(task.name)} is {task.state}"
    if task.waits_us:
        line += f"; waits: {_by_reason(task.waits_us)}"
    return f"{line}\n    {printable(task.source)}" if task.source else line


def _kernels(kernels: Sequence["KernelSummary"]) -> Iterator[str]:
    rows = [(_duration(k.total_us), _counted(k.tasks, "task"), _name(k.name)) for k in kernels]
    return _table(rows, ">><")


def _table(rows: Sequence[Sequence[str]], alignment: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignment, widths, strict=True)
        yield "".join(f"  {cell:{side}{width}}" for cell, side, width in cells).rstrip()


def _by_reason(times: Mapping[str, float]) -> str:
    longest_first = sorted(times.items(), key=lambda item: -item[1])
    return ", ".join(f"{_REASONS.get(why, why)} {_duration(time)}" for why, time in longest_first)


def _name(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}..."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _duration(microseconds: float) -> str:
    if microseconds >= 1e6:
        return f"{microseconds / 1e6:,.2f} s"
    if microseconds >= 1e3:
        return f"{microseconds / 1e3:.2f} ms"
    return f"{microseconds:.1f} us" if microseconds >= 1 else f"{microseconds * 1000:.0f} ns"
