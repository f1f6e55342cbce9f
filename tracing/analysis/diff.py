"""What changed between two traces. Each figure is a pair: before, and after."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from millstream.tracing.analysis.results import KernelSummary, RankSummary, Report, StepSummary
from millstream.tracing.analysis.summary import summarise_ranks
from millstream.tracing.analysis.totals import Totals
from millstream.tracing.model.kernel_names import told_apart
from millstream.tracing.model.timeline import Timeline
from millstream.tracing.text import (
    change,
    counted,
    duration,
    paragraphs,
    reason_named,
    shortened,
    table,
)

Times: TypeAlias = Sequence[float]

_ROWS_SHOWN = 12


@attrs.frozen(kw_only=True)
class KernelChange:
    name: str
    tasks: Sequence[int]
    total_us: Times


@attrs.frozen(kw_only=True)
class StepChange:
    """A step that only one trace has is 0 in the other."""

    name: str
    rank: int
    tasks: Sequence[int]
    duration_us: Times
    pace_us: Times
    busy_us: Times
    exposed_communication_us: Times


@attrs.frozen(kw_only=True)
class WaitChange:
    reason: str
    idle_us: Times  # Of all streams, added up.


@attrs.frozen(kw_only=True)
class Diff(Report):
    """The lists have the largest change first. Times other than the duration are of all ranks."""

    duration_us: Times
    compute_us: Times
    communication_us: Times
    exposed_communication_us: Times
    kernels: Sequence[KernelChange]
    steps: Sequence[StepChange]
    waits: Sequence[WaitChange]

    def __str__(self) -> str:
        return paragraphs(_sections(self))


def compare(before: Timeline, after: Timeline) -> Diff:
    sides = [summarise_ranks(before), summarise_ranks(after)]

    def of_all_ranks(figure: str) -> Times:
        return [round(sum(getattr(rank, figure) for rank in ranks), 3) for ranks in sides]

    return Diff(
        duration_us=[(each.end - each.start) / 1000 for each in (before, after)],
        compute_us=of_all_ranks("compute_us"),
        communication_us=of_all_ranks("communication_us"),
        exposed_communication_us=of_all_ranks("exposed_communication_us"),
        kernels=sorted(_kernels(before, after), key=lambda each: -_size(each.total_us)),
        steps=sorted(_steps(*sides), key=lambda each: -_size(each.pace_us)),
        waits=sorted(_waits(sides), key=lambda each: -_size(each.idle_us)),
    )


def _size(times: Times) -> float:
    return abs(times[1] - times[0])


def _pair(figure: str, both: Sequence[KernelSummary | StepSummary | None]) -> list[Any]:
    return [0 if each is None else getattr(each, figure) for each in both]


def _kernels(*timelines: Timeline) -> Iterator[KernelChange]:
    sides = [{each.name: each for each in Totals.of_work(side).by_kernel()} for side in timelines]
    for name in sides[0] | sides[1]:
        both = [side.get(name) for side in sides]
        yield KernelChange(name=name, tasks=_pair("tasks", both), total_us=_pair("total_us", both))


def _steps(before: Sequence[RankSummary], after: Sequence[RankSummary]) -> Iterator[StepChange]:
    old, new = ({rank.rank: rank.steps for rank in ranks} for ranks in (before, after))
    if len(old) == len(new) == 1:
        old = dict.fromkeys(new, before[0].steps)  # Two ranks of one run can be compared too.
    for rank in sorted(old | new):
        for both in _paired(old.get(rank, ()), new.get(rank, ())):
            yield StepChange(
                name=" -> ".join(dict.fromkeys(step.name for step in both if step)),
                rank=rank,
                tasks=_pair("tasks", both),
                duration_us=_pair("duration_us", both),
                pace_us=_pair("pace_us", both),
                busy_us=_pair("busy_us", both),
                exposed_communication_us=_pair("exposed_communication_us", both),
            )


def _paired(
    before: Sequence[StepSummary], after: Sequence[StepSummary]
) -> Iterator[tuple[StepSummary | None, StepSummary | None]]:
    """Steps go together by name or, if no name is in both, by order."""
    old, new = _by_name(before), _by_name(after)
    if old.keys().isdisjoint(new):
        yield from itertools.zip_longest(before, after)
    else:
        for name in {**old, **new}:
            yield from itertools.zip_longest(old.get(name, ()), new.get(name, ()))


def _by_name(steps: Sequence[StepSummary]) -> Mapping[str, Sequence[StepSummary]]:
    named = collections.defaultdict(list)
    for step in steps:
        named[step.name].append(step)
    return named


def _waits(sides: Sequence[Sequence[RankSummary]]) -> Iterator[WaitChange]:
    idle: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
    for side, ranks in enumerate(sides):
        for stream in (stream for rank in ranks for stream in rank.streams):
            for reason, time in stream.idle_by_reason_us.items():
                idle[reason][side] = round(idle[reason][side] + time, 3)
    return (WaitChange(reason=reason, idle_us=times) for reason, times in idle.items())


def _sections(diff: Diff) -> Iterator[Sequence[str]]:
    totals = {
        "duration": diff.duration_us,
        "compute": diff.compute_us,
        "communication": diff.communication_us,
        "exposed communication": diff.exposed_communication_us,
    }
    yield _changes("In all", "figure", list(totals.items()))
    several_ranks = len({step.rank for step in diff.steps}) > 1
    steps = [
        (f"rank {each.rank}: " * several_ranks + shortened(each.name), each.pace_us)
        for each in diff.steps
    ]
    yield _changes("Steps", "step", steps)
    yield _changes("Kernels", "kernel", _kernel_figures(diff.kernels))
    waits = [(reason_named(each.reason), each.idle_us) for each in diff.waits]
    yield _changes("Idle time of all streams", "reason", waits)


def _kernel_figures(kernels: Sequence[KernelChange]) -> list[tuple[str, Times]]:
    names = [kernel.name for kernel in kernels]
    names[:_ROWS_SHOWN] = told_apart(names[:_ROWS_SHOWN], 60)
    counts = (" -> ".join(f"{count:,}" for count in dict.fromkeys(each.tasks)) for each in kernels)
    return [
        (f"{name} ({count})", kernel.total_us)
        for name, count, kernel in zip(names, counts, kernels, strict=True)
    ]


def _changes(heading: str, noun: str, figures: Sequence[tuple[str, Times]]) -> list[str]:
    figures = [(name, times) for name, times in figures if any(times)]
    rows = [("before", "after", "change", "", "")]
    for name, (before, after) in figures[:_ROWS_SHOWN]:
        share = f"{after / before - 1:+.0%}" if before and after else "new" if after else "gone"
        rows.append((duration(before), duration(after), change(before, after), share, name))
    lines = [heading, *table(rows, ">>>><")]
    if len(figures) > _ROWS_SHOWN:
        lines.append(
            f"  and {counted(len(figures) - _ROWS_SHOWN, f'more {noun}')}, which --json lists"
        )
    return lines if figures else []
