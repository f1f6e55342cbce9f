"""Pairs each op of PyTorch's backward pass with the forward op that it differentiates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from millstream.tracing.model.columns import (
    NO_INDEX,
    NO_TIME,
    Chronology,
    Column,
    Mask,
    largest,
    lookup,
    smallest,
)
from millstream.tracing.model.timeline import Tasks, Timeline

_WRAPPER = "autograd::engine::evaluate_function"


class OpStart(NamedTuple):
    """One end of a `fwdbwd` flow."""

    thread: tuple[str, str]  # A pid and a tid.
    time: int


def forward_ops(
    timeline: Timeline,
    is_op: Mask,
    sequence: Column,
    flows: Sequence[tuple[OpStart, OpStart]],
    lanes: Mapping[tuple[str, str], int],
    origin: int,
) -> Column:
    """For each slice, the row of its forward op, or NO_INDEX. `origin` is the flows' time zero."""
    tasks = timeline.tasks
    forward = _by_sequence_number(tasks, np.where(is_op, sequence, 0))
    if flows:
        ends = [end for flow in flows for end in flow]
        lane = np.array([lanes.get(end.thread, len(timeline.lanes)) for end in ends])
        time = np.array([end.time for end in ends]) - origin
        ops = _slices_at(tasks, is_op, lane, time).reshape(-1, 2)
        source, target = ops[(ops != NO_INDEX).all(1)].T
        forward[target] = source
        # The engine's own slice around the op launches kernels too, which add up gradients.
        is_wrapper = timeline.named(lambda name: name.startswith(_WRAPPER), is_op)
        wrapper = _slices_at(tasks, is_wrapper, tasks.lane[target], tasks.start[target])
        forward[wrapper[wrapper != NO_INDEX]] = source[wrapper != NO_INDEX]
    return forward


def _by_sequence_number(tasks: Tasks, sequence: Column) -> Column:
    """Of the ops that carry a number, the last is the one that made the node and used it up.

    Each thread counts for itself, so a number that several threads have tells nothing.
    """
    forward = np.full(len(tasks), NO_INDEX)
    ops, backward = np.flatnonzero(sequence > 0), np.flatnonzero(sequence < 0)
    if len(ops) and len(backward):
        numbers, number = np.unique(np.abs(sequence[np.r_[ops, backward]]), return_inverse=True)
        own, wanted = number[: len(ops)], number[len(ops) :]
        threads = len(numbers), own, tasks.lane[ops]
        one_thread = smallest(*threads) == largest(*threads)
        last = Chronology(ops, own, tasks.start[ops]).latest(wanted, tasks.start[backward])
        forward[backward] = np.where(one_thread[wanted], last, NO_INDEX)
    return forward


def _slices_at(tasks: Tasks, among: Mask, lane: Column, time: Column) -> Column:
    """The last of these slices to start on each lane by that time, if it hasn't ended by then."""
    rows = np.flatnonzero(among)
    rows = rows[np.argsort(tasks.end[rows], kind="stable")]  # The longest wins a tie.
    found = Chronology(rows, tasks.lane[rows], tasks.start[rows]).latest(lane, time)
    return np.where(lookup(tasks.end, found, NO_TIME) >= time, found, NO_INDEX)
