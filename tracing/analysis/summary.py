"""Gathers the analyses into a `Summary`."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from millstream.tracing.analysis import usage
from millstream.tracing.analysis.coverage import Coverage
from millstream.tracing.analysis.critical import Path
from millstream.tracing.analysis.delays import Delays, peer_delays
from millstream.tracing.analysis.findings import findings
from millstream.tracing.analysis.report import Summary
from millstream.tracing.analysis.results import (
    CriticalPath,
    RankSummary,
    StreamSummary,
    ThreadSummary,
    by_word,
)
from millstream.tracing.analysis.stalls import stalls_by_line
from millstream.tracing.analysis.step_usage import summarise_steps
from millstream.tracing.analysis.tasks import describe_tasks
from millstream.tracing.analysis.totals import Totals
from millstream.tracing.model.columns import NO_TIME, Mask
from millstream.tracing.model.kernel_names import looks_like_communication, without_noise
from millstream.tracing.model.timeline import Category, Reason, SliceState, Timeline
from millstream.tracing.text import shortened

_TOP = 10
_UNFINISHED_SHOWN = 20


def summarise(timeline: Timeline, path: Path | None) -> Summary:
    tasks = timeline.tasks
    at_head = np.flatnonzero(timeline.stream_tasks() & tasks.unfinished() & (tasks.head != NO_TIME))
    delays = peer_delays(timeline)
    ranks = summarise_ranks(timeline, delays)
    totals = Totals.of_work(timeline)
    return Summary(
        start_us=timeline.start / 1000,
        duration_us=(timeline.end - timeline.start) / 1000,
        findings=findings(timeline, ranks, delays),
        ranks=ranks,
        top_kernels=totals.by_kernel(_TOP),
        top_ops=totals.by_op(_TOP),
        top_lines=totals.by_line(_TOP),
        critical_path=_describe_path(timeline, path) if path else None,
        straggler=delays.straggler if delays else None,
        unfinished=list(describe_tasks(timeline, at_head[:_UNFINISHED_SHOWN])),
        notes=[*timeline.notes, *_missing(timeline, ranks), *_uncounted_communication(timeline)],
    )


def summarise_ranks(timeline: Timeline, delays: Delays | None = None) -> list[RankSummary]:
    computing, compute = usage.compute_by_device(timeline)
    streams, steps = _streams(timeline), summarise_steps(timeline, computing)
    threads = _threads(timeline, [rank for rank in timeline.ranks if not streams[rank]])
    stalls = stalls_by_line(timeline)
    return [
        RankSummary(
            rank=rank,
            overlap_pct=100 * time.both / time.communication if time.communication else None,
            compute_us=time.compute / 1000,
            communication_us=time.communication / 1000,
            exposed_communication_us=(time.communication - time.both) / 1000,
            kept_waiting_us=None if delays is None else delays.by_rank[rank] / 1000,
            streams=streams[rank],
            threads=threads[rank],
            steps=steps[rank].steps,
            series=steps[rank].series,
            stalls=stalls[rank],
        )
        for rank, time in usage.overlap_by_rank(timeline, computing, compute).items()
    ]


def _count_by_lane(timeline: Timeline, which: Mask) -> list[int]:
    return list(np.bincount(timeline.tasks.lane[which], minlength=len(timeline.lanes)).tolist())


def _streams(timeline: Timeline) -> Mapping[int, Sequence[StreamSummary]]:
    tasks, is_task = timeline.tasks, timeline.stream_tasks()
    counted = is_task & timeline.in_window()
    counts = _count_by_lane(timeline, counted)
    failures = _count_by_lane(timeline, counted & (tasks.state == SliceState.FAILED))
    unfinished = _count_by_lane(timeline, is_task & tasks.unfinished())
    busy, idle = usage.busy_and_idle(timeline)
    streams = collections.defaultdict(list)
    for index in np.flatnonzero(_count_by_lane(timeline, is_task)).tolist():
        lane = timeline.lanes[index]
        streams[lane.rank].append(
            StreamSummary(
                name=lane.name,
                device=lane.device,
                tasks=counts[index],
                failed=failures[index],
                unfinished=unfinished[index],
                busy_us=int(busy[index]) / 1000,
                idle_us=(timeline.end - timeline.start - int(busy[index])) / 1000,
                idle_by_reason_us=by_word({why: int(time[index]) for why, time in idle.items()}),
            )
        )
    return streams


def _threads(timeline: Timeline, ranks: list[int]) -> Mapping[int, Sequence[ThreadSummary]]:
    """A thread is busy while it works. Where no slice is known to be work, all of them count."""
    threads: dict[int, list[ThreadSummary]] = collections.defaultdict(list)
    if not ranks:
        return threads
    tasks, shown = timeline.tasks, np.isin(timeline.task_ranks(), ranks)
    shown &= timeline.categories() <= Category.HOST
    works = shown & timeline.work()
    own = tasks[works if works.any() else shown]
    busy = Coverage(len(timeline.lanes), timeline.start, timeline.end).add(
        own.lane, own.start, own.end
    )
    counts = _count_by_lane(timeline, shown)
    for index in np.flatnonzero(counts).tolist():
        lane = timeline.lanes[index]
        threads[lane.rank].append(
            ThreadSummary(
                name=lane.name,
                process=lane.device,
                slices=counts[index],
                busy_us=int(busy[index]) / 1000,
            )
        )
    return threads


def _describe_path(timeline: Timeline, path: Path) -> CriticalPath:
    return CriticalPath(
        tasks=len(path.rows),
        inferred=int(path.inferred.sum()),
        work_us=int(path.work.sum()) / 1000,
        gaps_us=by_word(path.gaps),
        top_kernels=Totals(timeline, path.rows, path.work).by_kernel(_TOP),
    )


def _missing(timeline: Timeline, ranks: list[RankSummary]) -> Iterator[str]:
    streams = [stream for rank in ranks for stream in rank.streams]
    if not streams and any(rank.threads for rank in ranks):
        yield "No task ran on a device stream, so these are the figures of the host's threads."
    elif not streams:
        yield "No task ran on a device stream, so there is no busy time, overlap or critical path."
    elif not timeline.linked:
        yield "No critical path: this trace records neither launches nor waits between streams."
    if timeline.flows.inferred.any():
        yield "Some waits between streams weren't recorded, and are inferred from their timing."
    if any(Reason.UNKNOWN.word in stream.idle_by_reason_us for stream in streams):
        yield "Idle time is 'unknown' where the profiler recorded neither a late launch nor a wait."
    if ranks[0].kept_waiting_us is None and any(rank.communication_us for rank in ranks):
        if len(ranks) == 1:
            yield "To see which rank kept the others waiting, load their files together."
        else:
            yield "No straggler: no collective could be matched across these ranks."


def _uncounted_communication(timeline: Timeline) -> Iterator[str]:
    kernels = timeline.is_foreign() & (timeline.categories() == Category.KERNEL)
    labels = np.flatnonzero(np.bincount(timeline.tasks.label[kernels])).tolist()
    names = dict.fromkeys(timeline.labels[label].name for label in labels)
    if suspects := list(itertools.islice(filter(looks_like_communication, names), 3)):
        examples = ", ".join(shortened(without_noise(name), 60) for name in suspects)
        yield (
            f"Some kernels look like communication but are counted as compute, such as {examples}. "
            "To count them, pass --communication REGEX (communication= in Python)."
        )
