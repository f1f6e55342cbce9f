"""The few sentences that a reader should see first."""

import collections
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from millstream.tracing.analysis.delays import Delays
from millstream.tracing.analysis.results import Finding, RankSummary, StepSummary
from millstream.tracing.model.columns import NO_INDEX, NO_TIME
from millstream.tracing.model.kernel_names import without_noise
from millstream.tracing.model.peers import missing_ranks
from millstream.tracing.model.timeline import Category, Reason, SliceState, Timeline
from millstream.tracing.text import counted, duration, ranks_named, reason_named, shortened

_STANDS_OUT = 1.2  # Times the median step.
# A task is stuck after a second, or if nothing has ended for this share of the trace.
_STUCK, _QUIET_SHARE = 10**9, 0.1
# A launch is slow if it takes over a millisecond, and over this share of the trace.
_SLOW_LAUNCH, _SLOW_LAUNCH_SHARE = 10**6, 0.02
_NUMBERS = re.compile(r"\d+")


def findings(
    timeline: Timeline, ranks: Sequence[RankSummary], delays: Delays | None
) -> list[Finding]:
    """The gravest first."""
    return [
        *_prediction(timeline),
        *(list(_missing_peers(timeline)) or _stall(timeline)),
        *_failure(timeline),
        *_straggler(delays),
        *_slowest_step(ranks),
        *_slow_launch(timeline),
    ]


def _about(timeline: Timeline, row: int) -> tuple[str, int]:
    """A task's name and place in words, and its rank."""
    tasks = timeline.tasks
    lane, label = timeline.lanes[tasks.lane[row]], timeline.labels[tasks.label[row]]
    where = f"{shortened(without_noise(label.name), 48)} on {shortened(lane.name, 32)}"
    return f"{where} of rank {lane.rank}" if len(timeline.ranks) > 1 else where, lane.rank


def _prediction(timeline: Timeline) -> Iterator[Finding]:
    if timeline.prediction is None:
        return
    factors, recorded = timeline.prediction
    predicted = timeline.end - timeline.start
    changes = ", ".join(f"{shortened(pattern)}={factor:g}" for pattern, factor in factors.items())
    share = f" ({predicted / recorded - 1:+.1%})" if recorded else ""
    yield Finding(
        kind="what_if",
        text=f"With {changes or 'no change'}, the run would take {duration(predicted / 1000)} "
        f"instead of the recorded {duration(recorded / 1000)}{share}.",
    )


def _missing_peers(timeline: Timeline) -> Iterator[Finding]:
    """The first collective that is stuck, or was given up, because a rank never came."""
    tasks, rank = timeline.tasks, timeline.task_ranks()
    missing = {row: absent for row, absent in missing_ranks(timeline).items() if absent}
    if not missing:
        return
    # A rank that is itself waiting is not the cause, unless all wait for each other.
    waiting = {int(rank[row]) for row in missing}
    row = min(missing, key=lambda row: (waiting.issuperset(missing[row]), tasks.start[row]))
    present = sorted(
        int(rank[other]) for other in missing if tasks.meeting[other] == tasks.meeting[row]
    )
    name = shortened(timeline.labels[tasks.label[row]].name)
    absent, time = ranks_named(missing[row]), duration((tasks.end[row] - tasks.start[row]) / 1000)
    if tasks.state[row] == SliceState.RUNNING:
        text = f"{name} on {ranks_named(present)} waits for {absent}, still absent after {time}."
    else:
        text = f"{name} on {ranks_named(present)} waited {time} for {absent}, which never came."
    yield Finding(kind="hang", text=text, rank=missing[row][0], task=row)


def _stall(timeline: Timeline) -> Iterator[Finding]:
    """The task that the others wait behind, if it has been unfinished for long.

    A live program always has some tasks unfinished, and that alone is no hang.
    """
    tasks, is_task = timeline.tasks, timeline.stream_tasks()
    unfinished = is_task & tasks.unfinished()
    first = np.flatnonzero(unfinished & (tasks.head != NO_TIME))
    if not len(first):
        return
    running = first[tasks.state[first] == SliceState.RUNNING]
    since = np.where(tasks.state == SliceState.RUNNING, tasks.start, tasks.head)
    candidates = running if len(running) else first
    # Of those that run, a collective is the likeliest to be only waiting for another.
    talks = timeline.categories()[candidates] == Category.COLLECTIVE
    row = int(candidates[np.lexsort((since[candidates], talks))[0]])
    stuck = timeline.end - int(since[row])
    quiet = timeline.end - int(tasks.end[is_task & ~unfinished].max(initial=timeline.start))
    window = timeline.end - timeline.start
    if stuck < _STUCK and min(stuck, quiet) <= _QUIET_SHARE * window:
        return
    what, rank = _about(timeline, row)
    if tasks.joined[row] >= tasks.end[row]:
        doing = "waiting for its peers"
    else:
        doing = "running" if len(running) else "waiting to start"
    text = f"{what} is still {doing} after {duration(stuck / 1000)}"
    if queued := int((is_task & (tasks.state == SliceState.QUEUED)).sum()) - (not len(running)):
        text += f", with {counted(queued, 'task')} queued"
    yield Finding(kind="hang", text=f"{text}.", rank=rank, task=row)


def _failure(timeline: Timeline) -> Iterator[Finding]:
    tasks = timeline.tasks
    failed = np.flatnonzero(timeline.stream_tasks() & (tasks.state == SliceState.FAILED))
    if not len(failed):
        return
    row = int(failed[tasks.end[failed].argmin()])
    what, rank = _about(timeline, row)
    error = timeline.labels[tasks.label[row]].error.strip().partition("\n")[0]
    text = f"{what} failed"
    if len(failed) > 1:
        text += f", the first of {len(failed):,} that did"
    text += f": {shortened(error, 160).rstrip('.:')}." if error else "."
    yield Finding(kind="failure", text=text, rank=rank, task=row)


def _straggler(delays: Delays | None) -> Iterator[Finding]:
    if delays is not None and (rank := delays.straggler) is not None:
        waited = duration(delays.by_rank[rank] / 1000)
        text = f"Rank {rank} kept the others waiting longest: {waited} in all."
        yield Finding(kind="straggler", text=text, rank=rank, task=delays.worst)


class _Slowest(NamedTuple):
    """The slowest of a series of steps."""

    rank: int
    step: StepSummary
    series: Sequence[StepSummary]
    median_us: float

    def weight(self) -> float:
        """A step is as slow on the ranks that wait as on the one to blame, which should win."""
        excess = self.step.duration_us - self.median_us
        return excess - min(self.step.exposed_communication_us, excess) / 2


def _slowest_of_each_series(rank: RankSummary) -> Iterator[_Slowest]:
    """A series is the steps whose names differ only in their numbers or, failing any, all steps."""
    alike = collections.defaultdict(list)
    for step in rank.steps:
        alike[_NUMBERS.sub("", step.name)].append(step)
    for series in alike.values() if len(alike) < len(rank.steps) else [rank.steps]:
        if len(series) > 1:
            median = statistics.median_low(step.duration_us for step in series)
            yield _Slowest(rank.rank, max(series, key=lambda it: it.duration_us), series, median)


def _slowest_step(ranks: Sequence[RankSummary]) -> Iterator[Finding]:
    candidates = [slowest for rank in ranks for slowest in _slowest_of_each_series(rank)]
    if not candidates:
        return
    rank, step, series, median = max(candidates, key=_Slowest.weight)
    name = shortened(step.name, 48) + (f" of rank {rank}" if len(ranks) > 1 else "")
    took = duration(step.duration_us)
    if step.duration_us > _STANDS_OUT * median > 0:
        part, extra = _largest_excess(step, series)
        text = (
            f"{name} stands out: it took {took}, {step.duration_us / median:.1f} times the median "
            f"of {duration(median)}, with {duration(extra)} more of {part}."
        )
        yield Finding(kind="slow_step", text=text, rank=rank, step=step.id)
    else:
        text = (
            f"No step stands out. The slowest of {len(series):,} is {name}, "
            f"which took {took} against a median of {duration(median)}."
        )
        yield Finding(kind="steps", text=text, rank=rank, step=step.id)


def _largest_excess(step: StepSummary, steps: Sequence[StepSummary]) -> tuple[str, float]:
    """The part of a step that exceeds its median by most, and by how much."""

    def parts(step: StepSummary) -> dict[str, float]:
        idle = dict(step.idle_by_reason_us)
        peers = idle.get(Reason.PEERS.word, 0)  # It is communication time too.
        exposed = max(step.exposed_communication_us - peers, 0)
        work = {"compute": step.compute_us, "exposed communication": exposed}
        work["copies"] = max(step.busy_us - sum(work.values()), 0)
        return work | {f"idle time ({reason_named(why)})": time for why, time in idle.items()}

    others = [parts(each) for each in steps[:: len(steps) // 1000 + 1]]
    excess = {
        part: time - statistics.median_low(each.get(part, 0) for each in others)
        for part, time in parts(step).items()
    }
    part = max(excess, key=excess.__getitem__)
    return part, max(excess[part], 0)


def _slow_launch(timeline: Timeline) -> Iterator[Finding]:
    tasks, window = timeline.tasks, (timeline.start, timeline.end)
    rows = np.flatnonzero((tasks.reason == Reason.HOST) & (tasks.launcher != NO_INDEX))
    waited = tasks.ready[rows].clip(*window) - tasks.head[rows].clip(*window)
    slow = max(_SLOW_LAUNCH, _SLOW_LAUNCH_SHARE * (timeline.end - timeline.start))
    if waited.max(initial=0) > slow:
        row = int(rows[waited.argmax()])
        call = shortened(timeline.labels[tasks.label[tasks.launcher[row]]].name)
        what, rank = _about(timeline, row)
        text = f"The host spent {duration(waited.max() / 1000)} inside one {call}, for {what}."
        yield Finding(kind="slow_launch", text=text, rank=rank, task=row)
