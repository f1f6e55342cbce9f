"""When the host stood still until a task had ended.

No trace says so outright. Another profiler's shows the calls that block, and ours shows submits
that come hard on the heels of a task's end.
"""

import re

import attrs
import numpy as np

from millstream.tracing.columns import (
    NEVER,
    NO_INDEX,
    NO_TIME,
    Chronology,
    Column,
    Mask,
    Table,
    holding,
    lookup,
    previous,
)
from millstream.tracing.timeline import Category, Timeline

_SYNCHRONIZES = re.compile(
    r"(cu|cuda|hip|mtia|aclrt)\w*Synchronize|(cuda|hip)(Free|Memcpy|MemcpyWithStream)$"
)
_AWAIT = re.compile(r"\bawait\b")
_FULL_QUEUE = 500  # CUDA holds up a launch when about 1,000 are unfinished on its stream.
_WAKE_UP = 300_000  # The nanoseconds that an event loop may take from a task's end to a submit.
_PROMPT_SHARE = 5  # After a long task it may take longer: up to this share of the wait.


@attrs.frozen(eq=False)
class Awaits(Table):
    """From `since` the host had nothing to do but wait for `task`, and by `until` it went on."""

    task: Column = attrs.field(metadata=holding(np.int64))
    since: Column = attrs.field(metadata=holding(np.int64))
    until: Column = attrs.field(metadata=holding(np.int64))


def all_awaits(timeline: Timeline) -> Awaits:
    return Awaits.joined_from([blocking_calls(timeline), _full_queues(timeline), _own(timeline)])


def blocking_calls(timeline: Timeline) -> Awaits:
    """The calls that synchronize, and the copies to the host that return only when done."""
    tasks, rank = timeline.tasks, timeline.task_ranks()
    launched = np.flatnonzero(tasks.launcher != NO_INDEX)
    if not len(launched):
        return Awaits.of(0)
    synchronizes = _labelled(timeline, Category.HOST, _SYNCHRONIZES)
    calls: Column = np.flatnonzero(synchronizes)
    task = Chronology(launched, rank[launched], tasks.end[launched]).latest(
        rank[calls], tasks.end[calls]
    )
    # A task that another thread launched meanwhile is not what the call waited for.
    awaited = lookup(tasks.submitted, task, NEVER) <= tasks.start[calls]
    calls, task = calls[awaited], task[awaited]

    copies = launched[_labelled(timeline, Category.COPY, re.compile("DtoH|D2H"))[launched]]
    copies = copies[tasks.end[copies] <= tasks.end[tasks.launcher[copies]]]
    copies = copies[~synchronizes[tasks.launcher[copies]]]
    calls, task = np.r_[calls, tasks.launcher[copies]], np.r_[task, copies]
    return Awaits.of(len(task), task=task, since=tasks.start[calls], until=tasks.end[calls])


def _labelled(timeline: Timeline, category: Category, name: re.Pattern[str]) -> Mask:
    found = timeline.by_label(lambda it: it.category == category and bool(name.search(it.name)))
    return found.astype(bool)


def _full_queues(timeline: Timeline) -> Awaits:
    """The launch calls that waited for room, since the host was as far ahead as it may be."""
    tasks = timeline.tasks
    rows = np.flatnonzero(tasks.launcher != NO_INDEX)
    if len(rows) < _FULL_QUEUE:
        return Awaits.of(0)
    rows = rows[np.lexsort((tasks.start[rows], tasks.lane[rows]))]
    lane, called, returned = (
        tasks.lane[rows],
        tasks.submitted[rows],
        tasks.end[tasks.launcher[rows]],
    )
    usual = int(np.quantile(returned - called, 0.25))
    earlier, later = slice(None, -_FULL_QUEUE), slice(_FULL_QUEUE, None)
    is_deep = (lane[earlier] == lane[later]) & (tasks.end[rows[earlier]] > called[later])
    slow = np.flatnonzero(is_deep & (returned - called > 2 * usual)[later]) + _FULL_QUEUE
    # A graph's kernels share one call.
    slow = slow[np.unique(tasks.launcher[rows[slow]], return_index=True)[1]]
    task = Chronology(rows, lane, tasks.end[rows]).latest(lane[slow], returned[slow])
    awaits = Awaits.of(len(slow), task=task, since=called[slow] + usual, until=returned[slow])
    return awaits[lookup(tasks.end, task, NO_TIME) > awaits.since]


def _own(timeline: Timeline) -> Awaits:
    """Between two of a rank's submits, its host may have awaited the last task to end.

    It did if that task reads a result back, if its line says `await`, or if the next submit came
    right after it. Otherwise the pause is the host's own.
    """
    tasks, rank = timeline.tasks, timeline.task_ranks()
    rows = np.flatnonzero(timeline.stream_tasks() & ~timeline.is_foreign())
    rows = rows[tasks.submitted[rows] != NO_TIME]
    since = lookup(tasks.submitted[rows], previous(rank[rows], tasks.submitted[rows]), NEVER)
    until = tasks.submitted[rows]
    task = Chronology(rows, rank[rows], tasks.end[rows]).latest(rank[rows], until)
    end = lookup(tasks.end, task, NO_TIME)

    says_await = timeline.by_label(lambda label: bool(_AWAIT.search(label.source)))
    reads_back = timeline.by_lane(lambda lane: (lane.name, lane.kind) == ("host", "queue"))
    blocked, waking = end - np.minimum(since, end), until - np.maximum(end, since)
    promptly = waking <= np.maximum(blocked // _PROMPT_SHARE, np.minimum(blocked, _WAKE_UP))
    awaited = (blocked > 0) & (promptly | (lookup(says_await | reads_back, task, 0) == 1))
    return Awaits.of(len(rows), task=task, since=since, until=until)[awaited]
