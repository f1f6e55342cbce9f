"""Gathers the analyses into a `Summary`, and single tasks into `TaskInfo`."""

import collections
from collections.abc import Iterator, Mapping

import numpy as np

from millstream.tracing.analysis import usage
from millstream.tracing.analysis.critical import Path
from millstream.tracing.analysis.results import (
    CriticalPath,
    KernelSummary,
    RankSummary,
    StreamSummary,
    Summary,
    TaskInfo,
)
from millstream.tracing.peers import late_arrivals
from millstream.tracing.timeline import (
    NO_INDEX,
    NO_TIME,
    Column,
    Mask,
    Numbering,
    Reason,
    State,
    Timeline,
)

_TOP_KERNELS = 10
_UNFINISHED_SHOWN = 20


def summarise(timeline: Timeline, path: Path | None) -> Summary:
    tasks, is_task = timeline.tasks, timeline.stream_tasks()
    window = timeline.start, timeline.end
    # A cropped timeline also has the tasks that only waited in its window.
    counted = is_task & (tasks.start <= timeline.end)
    unfinished = is_task & tasks.unfinished()
    at_head = np.flatnonzero(unfinished & (tasks.head != NO_TIME))

    streams = _streams(timeline, is_task, counted, unfinished)
    delays = _delays(timeline)
    ranks = [
        RankSummary(
            rank=rank,
            overlap_pct=100 * time.both / time.communication if time.communication else None,
            compute_us=time.compute / 1000,
            communication_us=time.communication / 1000,
            kept_waiting_us=None if delays is None else delays[rank] / 1000,
            streams=streams[rank],
        )
        for rank, time in usage.overlap_by_rank(timeline).items()
    ]
    worked = tasks.end.clip(*window) - usage.work_start(tasks).clip(*window)
    ran = np.flatnonzero(counted & ~tasks.never_started())
    return Summary(
        start_us=timeline.start / 1000,
        duration_us=(timeline.end - timeline.start) / 1000,
        ranks=ranks,
        top_kernels=_top_kernels(timeline, ran, worked[ran]),
        critical_path=_describe_path(timeline, path) if path else None,
        straggler=max(delays, key=delays.__getitem__) if delays and any(delays.values()) else None,
        unfinished=list(describe_tasks(timeline, at_head[:_UNFINISHED_SHOWN])),
        notes=[*timeline.notes, *_missing(timeline, ranks)],
    )


def _by_word(times: Mapping[Reason, int]) -> dict[str, float]:
    return {reason.word: time / 1000 for reason, time in times.items() if time > 0}


def _streams(
    timeline: Timeline, is_task: Mask, counted: Mask, unfinished: Mask
) -> dict[int, list[StreamSummary]]:
    def count(which: Mask) -> list[int]:
        counts = np.bincount(timeline.tasks.lane[which], minlength=len(timeline.lanes))
        return list(counts.tolist())

    busy, idle = usage.busy_and_idle(timeline)
    failed = counted & (timeline.tasks.state == State.FAILED)
    counts, failures, open_tasks = count(counted), count(failed), count(unfinished)
    streams = collections.defaultdict(list)
    for index in np.flatnonzero(count(is_task)).tolist():
        lane = timeline.lanes[index]
        streams[lane.rank].append(
            StreamSummary(
                name=lane.name,
                device=lane.device,
                tasks=counts[index],
                failed=failures[index],
                unfinished=open_tasks[index],
                busy_us=int(busy[index]) / 1000,
                idle_us=(timeline.end - timeline.start - int(busy[index])) / 1000,
                idle_by_reason_us=_by_word({why: int(time[index]) for why, time in idle.items()}),
            )
        )
    return streams


def _delays(timeline: Timeline) -> dict[int, int] | None:
    """How long each rank kept its peers waiting. None if no two parts of a collective are known."""
    tasks, window = timeline.tasks, (timeline.start, timeline.end)
    if np.bincount(tasks.meeting[tasks.meeting != NO_INDEX]).max(initial=0) < 2:
        return None
    last, waiting = late_arrivals(timeline)
    waited = tasks.start[last].clip(*window) - tasks.start[waiting].clip(*window)
    late_rank = timeline.by_lane(lambda lane: lane.rank)[last]
    return {rank: int(waited[late_rank == rank].sum()) for rank in timeline.ranks}


def _top_kernels(timeline: Timeline, rows: Column, times: Column) -> list[KernelSummary]:
    names = Numbering[str]()
    name = names.column([label.name for label in timeline.labels])[timeline.tasks.label[rows]]
    counts, totals, words = np.bincount(name), np.bincount(name, times), list(names)
    used = np.flatnonzero(counts)
    return [
        KernelSummary(name=words[top], tasks=int(counts[top]), total_us=float(totals[top]) / 1000)
        for top in used[np.argsort(-totals[used], kind="stable")[:_TOP_KERNELS]].tolist()
    ]


def _describe_path(timeline: Timeline, path: Path) -> CriticalPath:
    return CriticalPath(
        tasks=len(path.rows),
        work_us=int(path.work.sum()) / 1000,
        gaps_us=_by_word(path.gaps),
        top_kernels=_top_kernels(timeline, path.rows, path.work),
    )


def _missing(timeline: Timeline, ranks: list[RankSummary]) -> Iterator[str]:
    streams = [stream for rank in ranks for stream in rank.streams]
    if not streams:
        yield "No task ran on a device stream, so there is no busy time, overlap or critical path."
        return
    if not timeline.linked:
        yield "No critical path: this trace doesn't record what its streams waited for."
    if any(Reason.UNKNOWN.word in stream.idle_by_reason_us for stream in streams):
        yield "Idle time is 'unknown' where the profiler recorded neither a late launch nor a wait."
    if ranks[0].kept_waiting_us is None and any(rank.communication_us for rank in ranks):
        if len(ranks) == 1:
            yield "To see which rank kept the others waiting, load their files together."
        else:
            yield "No straggler: no collective could be matched across these ranks."


def describe_tasks(timeline: Timeline, rows: Column) -> Iterator[TaskInfo]:
    def microseconds(time: int) -> float | None:
        return None if time == NO_TIME else time / 1000

    after: dict[int, dict[int, str]] = collections.defaultdict(dict)
    flows = timeline.flows[np.isin(timeline.flows.target, rows)]
    for source, target, why in zip(*flows.lists(), strict=True):
        after[target][source] = Reason(why).word

    chosen = timeline.tasks[rows]
    columns = (rows.tolist(), chosen.never_started().tolist(), *chosen.lists())
    for row, never_started, lane_number, label_number, state, reason, _, *times in zip(
        *columns, strict=True
    ):
        submitted, head, ready, start, joined, end = times
        lane, label = timeline.lanes[lane_number], timeline.labels[label_number]
        waits = collections.Counter[Reason]()
        if head != NO_TIME:
            released = start if ready == NO_TIME else ready
            waits[Reason(reason)] += released - head
            waits[Reason.UNKNOWN if lane.foreign else Reason.WORKER] += start - released
        waits[Reason.PEERS] += max(joined - start, 0)
        waits_us = _by_word(waits)
        if head != NO_TIME and ready == NO_TIME:
            waits_us.setdefault(Reason(reason).word, 0.0)  # It has only just begun to wait.
        yield TaskInfo(
            id=row,
            name=label.name,
            category=label.category.word,
            rank=lane.rank,
            device=lane.device,
            stream=lane.name,
            state=State(state).word,
            submitted_us=microseconds(submitted),
            ready_us=microseconds(ready),
            start_us=None if never_started else start / 1000,
            end_us=None if state in (State.QUEUED, State.RUNNING) else end / 1000,
            waits_us=waits_us,
            after=after.get(row, {}),
            shapes=label.shapes,
            source=label.source,
            span=label.span,
            error=label.error,
        )
