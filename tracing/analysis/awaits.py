"""When the host stood still until a task had ended.

A trace shows the calls that block, and our own awaits, but not the task that each waited for.
That is taken to be the last one to end before the host went on.
"""

import re

import attrs
import numpy as np

from millstream.tracing.analysis.hosts import task_hosts
from millstream.tracing.model.columns import (
    NO_INDEX,
    NO_TIME,
    Chronology,
    Column,
    Table,
    holding,
    lookup,
)
from millstream.tracing.model.timeline import Category, Timeline
from millstream.tracing.record.host import AWAIT

_BLOCKS = re.compile(
    rf"{AWAIT}$|(cu|hip|mtia|aclrt)\w*Synchronize|(cuda|hip)(Free|Memcpy|MemcpyWithStream)$"
)
_TO_HOST = re.compile("DtoH|D2H")
_FULL_QUEUE = 500  # CUDA holds up a launch when about 1,000 are unfinished on its stream.
_WAKE_UP = 300_000  # The nanoseconds that an event loop may take from a task's end to a submit.
_WAKE_UP_SHARE = 5  # After a long wait it may take longer: up to this share of the wait.


@attrs.frozen(eq=False)
class Awaits(Table):
    """From `since` the `host` had nothing to do but wait for `task`, and by `until` it went on."""

    host: Column = attrs.field(metadata=holding(np.int64))
    task: Column = attrs.field(metadata=holding(np.int64))
    since: Column = attrs.field(metadata=holding(np.int64))
    until: Column = attrs.field(metadata=holding(np.int64))


def all_awaits(timeline: Timeline) -> Awaits:
    found = [blocking_calls(timeline), _full_queues(timeline), _host_work(timeline)]
    return Awaits.joined_from(found if timeline.has_awaits else [*found, _guessed(timeline)])


def blocking_calls(timeline: Timeline) -> Awaits:
    """The calls that synchronize, and the copies to the host that return only when done."""
    tasks, category = timeline.tasks, timeline.categories()
    blocks = timeline.named(_BLOCKS.match, category == Category.HOST)
    launched = np.flatnonzero(
        (tasks.submitted != NO_TIME) & (timeline.work() | (tasks.batch != NO_INDEX))
    )
    copies = launched[timeline.named(_TO_HOST.search, category == Category.COPY)[launched]]
    copies = copies[tasks.end[copies] <= lookup(tasks.end, tasks.launcher[copies], NO_TIME)]
    blocks[tasks.launcher[copies]] = True
    calls = np.flatnonzero(blocks)
    if not len(calls):
        return Awaits.of(0)

    host, until = task_hosts(timeline), tasks.end[calls]
    task = Chronology(launched, host[launched], tasks.end[launched]).latest(host[calls], until)
    # While other threads or coroutines go on submitting, the host is not standing still.
    submits = Chronology(launched, host[launched], tasks.submitted[launched])
    last_submit = lookup(tasks.submitted, submits.latest(host[calls], until - 1), NO_TIME)
    since = np.maximum(tasks.start[calls], last_submit)
    awaits = Awaits.of(len(calls), host=host[calls], task=task, since=since, until=until)
    awaits = awaits[task != NO_INDEX]
    return attrs.evolve(awaits, task=timeline.batch_or_task(awaits.task))


def _full_queues(timeline: Timeline) -> Awaits:
    """The launch calls that waited for room, since the host was as far ahead as it may be."""
    tasks = timeline.tasks
    rows = np.flatnonzero((tasks.launcher != NO_INDEX) & timeline.is_foreign())
    if len(rows) < _FULL_QUEUE:
        return Awaits.of(0)
    rows = rows[np.lexsort((tasks.start[rows], tasks.lane[rows]))]
    lane, called = tasks.lane[rows], tasks.submitted[rows]
    returned = tasks.end[tasks.launcher[rows]]
    usual = int(np.quantile(returned - called, 0.25))
    earlier, later = slice(None, -_FULL_QUEUE), slice(_FULL_QUEUE, None)
    is_deep = (lane[earlier] == lane[later]) & (tasks.end[rows[earlier]] > called[later])
    slow = np.flatnonzero(is_deep & (returned - called > 2 * usual)[later]) + _FULL_QUEUE
    # A graph's kernels share one call.
    slow = slow[np.unique(tasks.launcher[rows[slow]], return_index=True)[1]]
    task = Chronology(rows, lane, tasks.end[rows]).latest(lane[slow], returned[slow])
    rank, since = timeline.task_ranks()[rows[slow]], called[slow] + usual
    awaits = Awaits.of(len(slow), host=rank, task=task, since=since, until=returned[slow])
    return awaits[lookup(tasks.end, task, NO_TIME) > awaits.since]


def _host_work(timeline: Timeline) -> Awaits:
    """Without a device, the host runs each op itself, and awaits what ends while it runs none."""
    tasks, rank, category = timeline.tasks, timeline.task_ranks(), timeline.categories()
    if timeline.stream_tasks().any():
        return Awaits.of(0)
    rows, ops = np.flatnonzero(timeline.work()), np.flatnonzero(category == Category.FUNCTION)
    last_op = Chronology(ops, rank[ops], tasks.start[ops]).latest(rank[rows], tasks.end[rows])
    is_op, until = category[rows] == Category.FUNCTION, tasks.end[rows]
    since = np.maximum(tasks.start[rows], np.where(is_op, NO_TIME, lookup(tasks.end, last_op, 0)))
    return Awaits.of(len(rows), host=rank[rows], task=rows, since=since, until=until)[since < until]


def _guessed(timeline: Timeline) -> Awaits:
    """Between two of a rank's submits, its host may have awaited the last task to end.

    It is taken to have if that left the rank with nothing to do, or if it submitted right after.
    """
    tasks, host = timeline.tasks, task_hosts(timeline)
    rows = np.flatnonzero(timeline.stream_tasks() & ~timeline.is_foreign())
    rows = rows[tasks.submitted[rows] != NO_TIME]
    rows = rows[np.lexsort((tasks.submitted[rows], host[rows]))]
    host, until = host[rows], tasks.submitted[rows]
    place = np.arange(len(rows)) - np.searchsorted(host, host)  # Among its host's submits.
    since = np.where(place == 0, until, np.roll(until, 1))

    ends = Chronology(rows, host, tasks.end[rows])
    task, drained = ends.latest(host, until), ends.count(host, until) >= place
    end = np.maximum(lookup(tasks.end, task, NO_TIME), since)
    blocked, waking = end - since, until - end
    promptly = waking <= np.maximum(blocked // _WAKE_UP_SHARE, np.minimum(blocked, _WAKE_UP))
    awaits = Awaits.of(len(rows), host=host, task=task, since=since, until=until)
    return awaits[(blocked > 0) & (drained | promptly)]
