"""A call of a graph, split into its operands and a key for all the rest."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from millstream.base.sites import Site
from millstream.kernels.graphs import ambient
from millstream.kernels.launch.call import stream_for
from millstream.kernels.plans.context import context_of
from millstream.kernels.values import Key, is_array, is_device_value
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.core import Lease
from millstream.memory.history.byteset import overlap
from millstream.memory.layout import Layout
from millstream.memory.read_only import ARRAY_ARGUMENT
from millstream.streams.calls.operands import Operands
from millstream.streams.task import Task

Overlaps = tuple[tuple[int, int, bool], ...]
"""Pairs of a call's buffers that may share bytes, and whether they are the very same elements."""


def is_operand(value: object) -> bool:
    """Whether a graph's function is to see this argument as a buffer."""
    return is_array(value) or is_device_value(value)


class Call:
    __slots__ = (
        *("buffers", "context", "given", "instance", "intake", "key", "objects", "overlaps"),
        "stream",
    )

    def __init__(
        self,
        instance: Sequence[object],
        stream: object,
        args: Sequence[object],
        kwargs: dict[str, Any],
        site: Site,
    ) -> None:
        self.key = key = Key(is_operand)
        for each in instance:
            key.identify(each)
        for each in args:
            key.add(each)
        for name, each in kwargs.items():
            key.items += ..., name
            key.add(each)
        ambient.add_errstate(key)
        self.instance = instance
        self.given = args, kwargs
        self.stream = stream_for(stream, *key.apart)
        self.context = context = context_of(self.stream)
        context.engine.check_open()
        if context.dependents.any and context.sink is None:
            context.dependents.separate_all()  # A replay can't stop to copy an element.
        self.intake = Operands(self.stream, site)
        self.buffers: list[Buffer] = []
        for operand in key.apart:
            if type(operand) is not Buffer or operand.lease.owner is not context:
                operand = self._take_in(operand.buffer if isinstance(operand, Writes) else operand)
            self.buffers.append(operand)
            key.items += form_of(operand)
        self.overlaps = overlaps(self.buffers)
        key.items.append(self.overlaps)
        self.objects = ids = [*map(id, key.apart), *map(id, key.containers)]  # For `is` to tell.
        if len(set(ids)) < len(ids):
            key.items.append(tuple(map(ids.index, ids)))

    def _take_in(self, operand: object) -> Buffer:
        buffer = self.intake.buffer(operand, "A graph's operand")
        if buffer is not (operand.out if isinstance(operand, Task) else operand):
            buffer.read_only = ARRAY_ARGUMENT
        return buffer


def form_of(buffer: Buffer) -> tuple[Hashable, ...]:
    """What a recording depends on, of an operand."""
    reason = buffer.read_only and buffer.read_only.reason
    if (pending := buffer.pending) is not None:
        return pending.outline, buffer.scalar, reason
    return buffer.layout, alignment_of(buffer), buffer.scalar, reason


def alignment_of(buffer: Buffer) -> int:
    """Memory that was wrapped, or viewed as another dtype, may lie anywhere."""
    array = buffer.array
    return array.dtype.alignment if type(array) is np.ndarray and array.flags.aligned else 1


def overlaps(buffers: Sequence[Buffer]) -> Overlaps:
    numbers: dict[Lease, int] = {}
    places = [
        (numbers.setdefault(each.lease, len(numbers)), each.layout, each.offset) for each in buffers
    ]
    return () if len(numbers) == len(places) else _overlaps(tuple(places))


@functools.lru_cache(maxsize=256)
def _overlaps(places: tuple[tuple[int, Layout | None, int], ...]) -> Overlaps:
    found = []
    for (first, one), (second, other) in itertools.combinations(enumerate(places), 2):
        if one[0] == other[0]:
            if one[1] is None or other[1] is None:
                found.append((first, second, False))
            elif overlap(one[1], other[1], other[2] - one[2]):
                found.append((first, second, one == other))
    return tuple(found)
