"""Finds the slices of another profiler whose recorded times can't be true."""

from collections.abc import Callable

import attrs
import numpy as np

from millstream.tracing.formats.slices import Slices
from millstream.tracing.model.columns import NEVER, NO_TIME, Column, Mask
from millstream.tracing.model.timeline import Category, SliceState
from millstream.tracing.text import counted, shortened

_HOUR = 3600 * 10**9
_DAY = 24 * _HOUR
# A task can overlap its neighbours, by rounding or by a dependent launch. It can't outlast so many.
_ENCLOSED = 4
_LOOKED_AT = 32  # How many of the last tasks to start within a task are examined.


def without_impossible_times(
    slices: Slices, lane: Column, category: Column, is_task: Mask, name_of: Callable[[int], str]
) -> tuple[Slices, Mask, list[str]]:
    """The slices, which of them to keep, and a note for each kind of fault among the others.

    `is_task` marks the work of streams, and `name_of` gives the name of a row.
    """
    keep = np.ones(len(slices), bool)
    notes: list[str] = []
    if not keep.any():
        return slices, keep, notes
    start = slices.start
    end = start + slices.duration.clip(0, NEVER - 1 - start.clip(0))

    def leave_out(wrong: Mask, fault: str) -> None:
        if len(rows := np.flatnonzero(wrong & keep)):
            keep[rows] = False
            example = shortened(name_of(rows[np.argmax(is_task[rows])]))
            such = "" if len(rows) == 1 else "such as "
            notes.append(f"Left out {counted(len(rows), 'slice')} ({such}{example}) {fault}.")

    leave_out(_untimed(slices, end, is_task), "whose time the profiler failed to record")
    backwards = (slices.duration < 0) & (slices.duration != NO_TIME)
    leave_out(is_task & backwards, "whose recorded end is before the start")
    if is_task.any():
        # The host and the device are judged apart, since they may have different clocks.
        for side in (is_task, ~is_task):
            leave_out(_far_off(start, end, side & keep), "whose recorded time is days off the rest")
    finished = is_task & keep & (slices.state == SliceState.OK)
    leave_out(
        _enclosing(slices, end, lane, finished),
        "whose recorded length can't be true, since it spans later tasks of the same stream",
    )

    # A range on a device is drawn around its tasks, so a wrong one has stretched it too.
    is_range = category == Category.ANNOTATION
    if (is_task & ~keep).any() and (sound := keep & ~is_range).any():
        cut_start, cut_end = (
            np.where(is_range, time.clip(start[sound].min(), end[sound].max()), time)
            for time in (start, end)
        )
        slices = attrs.evolve(slices, start=cut_start, duration=cut_end - cut_start)
    return slices, keep, notes


def _untimed(slices: Slices, end: Column, is_task: Mask) -> Mask:
    """A time that wasn't measured is written as zero, but a profile may also begin at zero."""
    timed = slices.start > 0
    if timed.all() or not timed.any():
        return np.zeros_like(timed)
    first = int(slices.start[timed].min())
    length = int(end[timed].max()) - first
    if first > max(100 * length, _HOUR):
        return ~timed
    untimed: Mask = is_task & (slices.start == 0)
    if len(rows := np.flatnonzero(untimed)):
        calls = slices.correlation[timed & ~is_task]
        launched_later = np.isin(slices.correlation[rows], calls[calls != 0])
        is_empty, lies_apart = end[rows] == 0, first - end[rows] > length
        # Any one of these signs can occur in a sound profile.
        untimed[rows] = np.sum([launched_later, is_empty, lies_apart], axis=0) >= 2
    return untimed


def _far_off(start: Column, end: Column, among: Mask) -> Mask:
    if not among.any():
        return among
    middle = np.quantile(start[among], 0.5, method="lower")
    far: Mask = among & ((start < middle - _DAY) | (end > middle + _DAY))
    return far


def _enclosing(slices: Slices, end: Column, lane: Column, among: Mask) -> Mask:
    """The tasks that several later ones of their stream both start and end within.

    The kernels of one graph share a launch and may run side by side, so they don't count.
    """
    start, launch = slices.start, slices.correlation
    found = np.zeros(len(slices), bool)
    rows = np.flatnonzero(among & (end > start))
    rows = rows[np.lexsort((-end[rows], start[rows], lane[rows]))]
    for own in np.split(rows, np.flatnonzero(np.diff(lane[rows])) + 1):
        suspects = np.flatnonzero(start[own[_ENCLOSED:]] < end[own[:-_ENCLOSED]])
        outer = own[suspects]
        beyond = np.searchsorted(start[own], end[outer])
        enclosed = np.zeros(len(outer), np.int64)
        for back in range(1, _LOOKED_AT + 1 if len(outer) else 0):
            inner = own[np.maximum(beyond - back, suspects)]
            within = (start[inner] > start[outer]) & (end[inner] <= end[outer])
            enclosed += within & ((launch[inner] != launch[outer]) | (launch[outer] == 0))
        found[outer] = enclosed >= _ENCLOSED
    return found
