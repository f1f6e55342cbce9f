"""The few sentences that a reader should see first."""

from collections.abc import Iterator, Sequence

import numpy as np

from millstream.tracing.analysis.delays import Delays
from millstream.tracing.analysis.results import Finding, RankSummary
from millstream.tracing.analysis.slow_steps import slowest_step
from millstream.tracing.analysis.stalls import longest_stall
from millstream.tracing.analysis.tasks import task_named
from millstream.tracing.model.columns import NO_INDEX, NO_TIME, Column
from millstream.tracing.model.peers import missing_ranks, stranded_parts
from millstream.tracing.model.timeline import Category, Reason, SliceState, Timeline
from millstream.tracing.text import counted, duration, ranks_named, shortened

# A task is stuck after a second, or if nothing has ended for this share of the trace.
_STUCK, _QUIET_SHARE = 10**9, 0.1
# A launch is slow if it takes over a millisecond, and over this share of the trace.
_SLOW_LAUNCH, _SLOW_LAUNCH_SHARE = 10**6, 0.02


def findings(
    timeline: Timeline, ranks: Sequence[RankSummary], delays: Delays | None
) -> list[Finding]:
    """The gravest first."""
    hangs = list(_missing_peers(timeline)) or list(_stuck(timeline))
    crashes, failures = _failures(timeline)
    return [
        *_prediction(timeline),
        *crashes,  # The other ranks' waits for this one are only its effect.
        *hangs,
        *failures,
        *_lost_time(timeline, ranks, delays),
        *_slow_launch(timeline),
        *_failed_items(timeline),
    ]


def _about(timeline: Timeline, row: int) -> tuple[str, int]:
    """A task's name and place in words, and its rank."""
    lane, where = timeline.lanes[timeline.tasks.lane[row]], task_named(timeline, row)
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
    name = shortened(timeline.label_of(row).name)
    # A rank may have come after this part gave up, which is not what it waited for.
    never_came = [peer for peer in missing[row] if peer not in present]
    present = [peer for peer in present if never_came or peer not in missing[row]]
    culprits = never_came or missing[row]
    absent, time = ranks_named(culprits), duration((tasks.end[row] - tasks.start[row]) / 1000)
    if tasks.state[row] == SliceState.RUNNING:
        text = f"{name} on {ranks_named(present)} waits for {absent}, still absent after {time}."
    else:
        text = f"{name} on {ranks_named(present)} waited {time} for {absent}, which "
        text += "never came." if never_came else "came too late."
    yield Finding(kind="hang", text=text, rank=culprits[0], task=row)


def _stuck(timeline: Timeline) -> Iterator[Finding]:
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


def _failures(timeline: Timeline) -> tuple[list[Finding], Iterator[Finding]]:
    """The exception that ended a rank or the script, and the first task to fail before that."""
    tasks = timeline.tasks
    failed = np.flatnonzero(timeline.stream_tasks() & (tasks.state == SliceState.FAILED))
    found = []
    if len(crashes := timeline.rows_of(Category.CRASH)):
        # Every rank's script ends with the error of the first worker to fail.
        row = min(
            crashes.tolist(),
            key=lambda row: (timeline.label_of(row).name == "script", tasks.end[row]),
        )
        failed = failed[(tasks.end[failed] <= tasks.end[row]) & ~stranded_parts(timeline)[failed]]
        if not (
            len(failed) and _error(timeline, row) == _error(timeline, _first(timeline, failed))
        ):
            found.append(_crash(timeline, row))
    return found, _first_failure(timeline, failed, "{} failed")


def _failed_items(timeline: Timeline) -> Iterator[Finding]:
    """Those that a batch gave an error of their own."""
    tasks = timeline.tasks
    failed = np.flatnonzero((tasks.batch != NO_INDEX) & (tasks.state == SliceState.FAILED))
    failed = failed[tasks.state[tasks.batch[failed]] == SliceState.OK]
    return _first_failure(timeline, failed, "An item of {} failed")


def _first_failure(timeline: Timeline, failed: Column, sentence: str) -> Iterator[Finding]:
    if not len(failed):
        return
    row = _first(timeline, failed)
    task = timeline.batch_or_task(np.array([row])).item()
    what, rank = _about(timeline, task)
    text = sentence.format(what)
    if len(failed) > 1:
        text += f", the first of {len(failed):,} that did"
    text += f": {error}." if (error := _error(timeline, row)) else "."
    yield Finding(kind="failure", text=text, rank=rank, task=task)


def _crash(timeline: Timeline, row: int) -> Finding:
    tasks = timeline.tasks
    label, rank = timeline.label_of(row), timeline.lanes[tasks.lane[row]].rank
    is_one_script = label.name == "script" and len(timeline.ranks) == 1
    where = f" at {shortened(label.source.partition('  ')[0])}" if label.source else ""
    text = f"{'The script' if is_one_script else f'Rank {rank}'} failed{where}: "
    return Finding(kind="failure", text=f"{text}{_error(timeline, row)}.", rank=rank, task=row)


def _first(timeline: Timeline, rows: Column) -> int:
    return int(rows[timeline.tasks.end[rows].argmin()])


def _error(timeline: Timeline, row: int) -> str:
    first_line = timeline.label_of(row).error.strip().partition("\n")[0]
    return shortened(first_line, 160).rstrip(".:")


def _lost_time(
    timeline: Timeline, ranks: Sequence[RankSummary], delays: Delays | None
) -> list[Finding]:
    """The straggler and the slowest step. A stall goes before one that it may half explain."""
    found = list(slowest_step(timeline, ranks))
    if delays is not None and (rank := delays.straggler) is not None:
        waited = delays.by_rank[rank] / 1000
        text = f"Rank {rank} kept the others waiting longest: {duration(waited)} in all."
        straggler = Finding(kind="straggler", text=text, rank=rank, task=delays.worst)
        found.insert(0, (straggler, waited / max(len(ranks) - 1, 1)))
    for stall, length in longest_stall(timeline):
        lesser = (place for place, (_, lost) in enumerate(found) if lost <= 2 * length)
        found.insert(next(lesser, len(found)), (stall, length))
    return [finding for finding, _ in found]


def _slow_launch(timeline: Timeline) -> Iterator[Finding]:
    tasks, window = timeline.tasks, (timeline.start, timeline.end)
    rows = np.flatnonzero((tasks.reason == Reason.HOST) & (tasks.launcher != NO_INDEX))
    waited = tasks.ready[rows].clip(*window) - tasks.head[rows].clip(*window)
    slow = max(_SLOW_LAUNCH, _SLOW_LAUNCH_SHARE * (timeline.end - timeline.start))
    if waited.max(initial=0) > slow:
        row = int(rows[waited.argmax()])
        call = shortened(timeline.label_of(tasks.launcher[row]).name)
        what, rank = _about(timeline, row)
        text = f"The host spent {duration(waited.max() / 1000)} inside one {call}, for {what}."
        yield Finding(kind="slow_launch", text=text, rank=rank, task=row)
