"""Which step stands out, where its extra time went, and which task or stall is to blame."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from millstream.tracing.analysis.division import stalls_of_steps
from millstream.tracing.analysis.results import Finding, RankSummary, SeriesSummary, StepSummary
from millstream.tracing.analysis.stalls import holder
from millstream.tracing.analysis.tasks import task_named
from millstream.tracing.model.columns import NO_INDEX, NO_TIME, Column
from millstream.tracing.model.steps import work_of_steps
from millstream.tracing.model.timeline import Category, Reason, Timeline
from millstream.tracing.text import cause_named, counted, duration, shortened

_STANDS_OUT = 1.2  # Times the median step.
_WORTH_NAMING = 0.25  # A second cause is named if it is this share of the first.
_KINDS_OF_WORK = {Category.KERNEL: "compute", Category.COPY: "copies"}


class _Slowest(NamedTuple):
    """The slowest of a series of steps, beside the median one."""

    rank: int
    series: SeriesSummary
    step: StepSummary
    typical: StepSummary

    def extra(self) -> dict[str, float]:
        """By cause, the largest first."""
        usual = self.typical.causes_us
        extra = {cause: time - usual.get(cause, 0) for cause, time in self.step.causes_us.items()}
        return dict(sorted(extra.items(), key=lambda item: -item[1]))

    def weight(self) -> float:
        """A step is as slow on the ranks that wait as on the one to blame, which should win."""
        excess = self.step.pace_us - self.typical.pace_us
        return excess - min(self.step.exposed_communication_us, excess) / 2


class _Blame(NamedTuple):
    words: str  # They follow "more of".
    task: int | None = None
    stall: int | None = None


def slowest_step(
    timeline: Timeline, ranks: Sequence[RankSummary]
) -> Iterator[tuple[Finding, float]]:
    """Its finding, and the microseconds by which it stands out."""
    steps = {step.id: step for rank in ranks for step in rank.steps}
    candidates = [
        _Slowest(rank.rank, series, steps[series.slowest], steps[series.typical])
        for rank in ranks
        for series in rank.series
    ]
    if not candidates:
        return
    outliers = [it for it in candidates if it.step.pace_us > _STANDS_OUT * it.typical.pace_us]
    longest = max(candidates, key=lambda it: it.step.pace_us)
    slowest = max(outliers, key=_Slowest.weight, default=longest)
    rank, series, step, typical = slowest
    name = shortened(step.name, 48) + (f" of rank {rank}" if len(ranks) > 1 else "")
    took = "took" if step.pace_us == step.duration_us else "had a pace of"
    took += " at least" * step.partial + f" {duration(step.pace_us)}"
    median = duration(typical.pace_us)
    if not outliers:
        is_one_kind = all(len(each.steps) <= series.count + 1 for each in ranks)
        among = "" if is_one_kind else " from those of its kind"
        text = (
            f"No step stands out{among}. The slowest of {series.count:,} is {name}, "
            f"which {took} against a median of {median}."
        )
        yield Finding(kind="steps", text=text, rank=rank, step=step.id), 0
        return

    (cause, most), *others = slowest.extra().items()
    blame = _Suspects(timeline, step, typical).blame(cause)
    times = f"{step.pace_us / typical.pace_us:.1f} times" if typical.pace_us else "against"
    text = (
        f"{name} stands out: it {took}, {times} the median of {median}, "
        f"with {duration(most)} more of {blame.words}"
    )
    if others and others[0][1] > _WORTH_NAMING * most:
        text += f", and {duration(others[0][1])} more of {cause_named(others[0][0])}"
    links = {"rank": rank, "step": step.id, "task": blame.task, "stall": blame.stall}
    yield Finding(kind="slow_step", text=f"{text}.", **links), step.pace_us - typical.pace_us


def _paced(step: StepSummary) -> tuple[int, int]:
    since = round(step.pace_start_us * 1000)
    return since, since + round(step.pace_us * 1000)


def _in_pace(step: StepSummary, since: Column, until: Column) -> Column:
    """How much of each interval lies in the time by which the step is compared."""
    return np.where(since == NO_TIME, 0, until.clip(*_paced(step)) - since.clip(*_paced(step)))


class _Suspects:
    """The tasks and stalls in a slow step's time."""

    def __init__(self, timeline: Timeline, step: StepSummary, typical: StepSummary) -> None:
        self._timeline, self._tasks = timeline, timeline.tasks
        self._step, self._typical = step, typical
        rows, owner = work_of_steps(timeline)
        self._rows, self._usual_rows = rows[owner == step.id], rows[owner == typical.id]

    def blame(self, cause: str) -> _Blame:
        tasks, rows, words = self._tasks, self._rows, cause_named(cause)
        if cause in ("work", "communication"):
            return self._work(cause)
        if cause == "awaits":
            return _Blame(f"{words}, or its own code between them")
        if cause == "queue":
            return self._queue(words)
        if cause == Reason.LOOP_BLOCKED.word:
            return self._stall(words)
        if cause == Reason.PEERS.word:
            return self._longest(f"{words}, in", rows, tasks.start, tasks.joined)
        waiting = rows[[Reason(why).word == cause for why in tasks.reason[rows].tolist()]]
        if cause != Reason.UNKNOWN.word and len(waiting):
            return self._longest(f"{words}, before", waiting, tasks.head, tasks.ready)
        return _Blame(words)

    def _work(self, cause: str) -> _Blame:
        """The longest task of the name whose time grew most."""
        timeline, tasks = self._timeline, self._tasks
        category, start = timeline.categories(), tasks.work_start()
        growth: dict[str, int] = collections.defaultdict(int)
        own = []
        for sign, rows, step in (1, self._rows, self._step), (-1, self._usual_rows, self._typical):
            rows = np.unique(timeline.batch_or_task(rows))
            rows = rows[(category[rows] == Category.COLLECTIVE) == (cause == "communication")]
            rows = rows[category[rows] != Category.ITEM]
            times = _in_pace(step, start[rows], tasks.end[rows])
            for row, time in zip(rows.tolist(), times.tolist(), strict=True):
                growth[timeline.label_of(row).name] += sign * time
                own += [row] if sign == 1 else []
        if not own:
            return _Blame(cause_named(cause))
        # An async function lasts as long as what it awaits, so that is the better answer.
        labels = {row: timeline.label_of(row) for row in own}
        grew = {row: growth[it.name] * (1 if it.on_loop else 2) for row, it in labels.items()}
        row = max(own, key=lambda row: (grew[row], tasks.end[row] - start[row]))
        words = _KINDS_OF_WORK.get(Category(category[row]), cause_named(cause))
        return _Blame(f"{words}, above all in {self._described(row)}", row)

    def _queue(self, words: str) -> _Blame:
        """The task that waited longest, or the one that it spent most of that time behind."""
        tasks, rows = self._tasks, self._rows
        since = np.where(tasks.reason == Reason.BATCH, tasks.ready, tasks.submitted)
        # A wait costs the step nothing while an earlier task of its own is on a worker.
        ran = rows[[not self._timeline.label_of(row).on_loop for row in rows.tolist()]]
        ran = ran[np.argsort(tasks.start[ran], kind="stable")]
        begun = tasks.start[ran].searchsorted(tasks.start[rows])
        busy_until = np.maximum.accumulate(np.r_[NO_TIME, tasks.end[ran]])[begun]
        since[rows] = np.maximum(since[rows], busy_until).clip(max=tasks.start[rows])
        waited = _in_pace(self._step, since[rows], tasks.start[rows])
        first = rows.item(waited.argmax())
        row = self._timeline.batch_or_task(np.array([first])).item()
        if self._timeline.categories()[row] == Category.ITEM:  # No batch ever took it.
            return _Blame(words)
        ahead = np.flatnonzero((tasks.lane == tasks.lane[row]) & self._timeline.work())
        wait = since[first], tasks.start[first]
        held = _in_pace(self._step, tasks.start[ahead].clip(*wait), tasks.end[ahead].clip(*wait))
        if 2 * held.max() >= waited.max() > 0:
            blocker = ahead.item(held.argmax())
            return _Blame(f"{words}, behind {self._described(blocker)}", blocker)
        if count := int((held > 0).sum()):
            return _Blame(
                f"{words}, behind {counted(count, 'task')}, for {self._described(row)}", row
            )
        if 2 * (tasks.ready[row] - since[first]) > waited.max():
            return _Blame(f"{words}, for the inputs of {self._described(row)}", row)
        return _Blame(f"{words}, until a worker was up or free for {self._described(row)}", row)

    def _stall(self, words: str) -> _Blame:
        tasks, count = self._tasks, len(self._timeline.steps)
        since, until = (np.full(count, time) for time in _paced(self._step))
        step, stalls = stalls_of_steps(self._timeline, since, until)
        stalls = stalls[step == self._step.id]
        row = stalls.item(_in_pace(self._step, tasks.start[stalls], tasks.end[stalls]).argmax())
        return _Blame(f"{words}, held longest{holder(self._timeline, row)}", stall=row)

    def _longest(self, words: str, rows: Column, since: Column, until: Column) -> _Blame:
        longest = rows[[_in_pace(self._step, since[rows], until[rows]).argmax()]]
        row = self._timeline.batch_or_task(longest).item()
        if self._timeline.categories()[row] == Category.ITEM:
            return _Blame(words.rpartition(",")[0])
        return _Blame(f"{words} {self._described(row)}", row)

    def _described(self, row: int) -> str:
        """As in "embed on model (a batch of 8)"."""
        timeline, tasks = self._timeline, self._tasks
        text, batch = task_named(timeline, row), tasks.launcher[row]
        size = (tasks.batch == row).sum() or (batch != NO_INDEX and (tasks.batch == batch).sum())
        return f"{text} (a batch of {size:,})" if size else text
