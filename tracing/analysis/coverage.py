"""Unions of intervals, for many groups at once."""

import numpy as np

from millstream.tracing.model.columns import Column


class Coverage:
    """The time in a window that is covered so far, in each of several groups.

    The groups' windows are laid end to end on one line, so that one sort serves them all.
    """

    def __init__(self, groups: int, start: int, end: int) -> None:
        self._window = start, end
        self._stride = end - start + 1
        self._dtype = np.int64 if groups * self._stride < 2**63 else object
        self._origins = np.arange(groups + 1).astype(self._dtype) * self._stride
        self._starts = self._ends = np.zeros(0, self._dtype)
        self._covered: Column = np.zeros(groups, np.int64)

    def add(self, group: Column, start: Column, end: Column) -> Column:
        """Covers the intervals too, and returns how much time that added in each group."""
        start, end = start.clip(*self._window), end.clip(*self._window)
        some = end > start
        if not some.any():
            return np.zeros_like(self._covered)
        origin = self._origins[group[some]] - self._window[0]
        starts = np.concatenate([self._starts, origin + start[some]])
        ends = np.concatenate([self._ends, origin + end[some]])
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        apart = starts[1:] > reach[:-1]
        self._starts, self._ends = starts[np.r_[True, apart]], reach[np.r_[apart, True]]

        running = np.r_[0, np.cumsum(self._ends - self._starts)]
        covered: Column = np.diff(running[np.searchsorted(self._starts, self._origins)])
        added, self._covered = (covered - self._covered).astype(np.int64), covered
        return added

    def intervals(self) -> tuple[Column, Column, Column]:
        """What is covered, as disjoint intervals: the group, start and end of each."""
        group = (self._starts // self._stride).astype(np.int64)
        origin = self._origins[group] - self._window[0]
        return (
            group,
            (self._starts - origin).astype(np.int64),
            (self._ends - origin).astype(np.int64),
        )

    def within(self, group: Column, start: Column, end: Column) -> Column:
        """How much of each interval is covered in its group."""
        running = np.r_[0, np.cumsum(self._ends - self._starts)]
        reach = np.r_[0, self._ends]

        def covered_by(time: Column) -> Column:
            point = self._origins[group] - self._window[0] + time.clip(*self._window)
            begun = np.searchsorted(self._starts, point, "right")
            covered: Column = running[begun] - np.maximum(reach[begun] - point, 0)
            return covered

        return (covered_by(end) - covered_by(start)).astype(np.int64)
