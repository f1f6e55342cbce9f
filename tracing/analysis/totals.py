"""Work added up by kernel, by op and by line."""

from collections.abc import Iterable
from typing import Self

import numpy as np

from millstream.tracing.analysis.results import KernelSummary
from millstream.tracing.model.columns import Column, Numbering
from millstream.tracing.model.timeline import Timeline


class Totals:
    """Each result is in falling order of time, and has at most `limit` entries."""

    def __init__(self, timeline: Timeline, rows: Column, times: Column) -> None:
        label, count = timeline.tasks.label[rows], len(timeline.labels)
        tasks = np.bincount(label, minlength=count)
        used = np.flatnonzero(tasks)
        self._labels = [timeline.labels[index] for index in used.tolist()]
        self._tasks, self._times = tasks[used], np.bincount(label, times, count)[used]
        launched = timeline.is_foreign()[rows] & timeline.stream_tasks().any()
        self._has_op = np.bincount(label[launched], minlength=count)[used] > 0

    @classmethod
    def of_work(cls, timeline: Timeline) -> Self:
        """All the work in the window, without a collective's wait for its peers."""
        tasks, window = timeline.tasks, (timeline.start, timeline.end)
        rows = np.flatnonzero(timeline.work() & ~tasks.never_started() & timeline.in_window())
        worked = tasks.end[rows].clip(*window) - tasks.work_start()[rows].clip(*window)
        return cls(timeline, rows, worked)

    def by_kernel(self, limit: int | None = None) -> list[KernelSummary]:
        return self._grouped((label.name for label in self._labels), limit)

    def by_op(self, limit: int) -> list[KernelSummary]:
        """Our own tasks, and the work of a host, are ops in themselves."""
        pairs = zip(self._labels, self._has_op.tolist(), strict=True)
        ops = ((label.op or None) if has_op else label.name for label, has_op in pairs)
        return self._grouped(ops, limit)

    def by_line(self, limit: int) -> list[KernelSummary]:
        return self._grouped((label.source or None for label in self._labels), limit)

    def _grouped(self, keys: Iterable[str | None], limit: int | None) -> list[KernelSummary]:
        """`keys` has one for each label, and None for those that are in no group."""
        known = Numbering[str | None]({None: 0})
        group = known.column(keys)
        tasks, times = (np.bincount(group, each, len(known)) for each in (self._tasks, self._times))
        names = list(known)
        return [
            KernelSummary(
                name=str(names[top]), tasks=int(tasks[top]), total_us=times.item(top) / 1000
            )
            for top in (np.argsort(-times[1:], kind="stable")[:limit] + 1).tolist()
        ]
