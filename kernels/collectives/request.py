"""A call of a collective, checked and put in order."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.base.sites import Site
from millstream.kernels.collectives.calls import (
    ALL_REDUCE,
    BROADCAST,
    OPS,
    REDUCE,
    Call,
    Kind,
    Layouts,
    packed,
)
from millstream.kernels.launch.call import may_overlap
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout
from millstream.memory.spec import as_integers
from millstream.streams.calls.operands import Operands
from millstream.streams.core import BaseStream
from millstream.streams.task import Task


@attrs.frozen(slots=False)
class Role:
    """What a call is, apart from its arrays."""

    kind: Kind
    seat: int
    size: int
    op: str | None = None
    root: int | None = None

    @functools.cached_property
    def sends(self) -> bool:
        return self.kind.sends(self.seat, self.root)

    @functools.cached_property
    def receives(self) -> bool:
        return self.kind.receives(self.seat, self.root)

    def describe(
        self, inputs: Sequence[Layout], counts: object, outs: Sequence[Layout] | None
    ) -> Call:
        """The call with these arrays. Raises what is wrong with it, whatever the peers do."""
        if counts is not None:
            counts = as_counts(counts, self.size)
        call = Call(self.kind, self.op, self.root, tuple(map(packed, inputs)), counts)
        call.check()
        if not self.receives:
            return call
        room = None if outs is None else tuple(map(packed, outs))
        if not inputs or self.kind.joins:
            return call._replace(outs=room)
        result = call.result(self.seat, self.size)
        if room is not None:
            check_room(self.kind.name, result, room)
        return call._replace(outs=result)


def check_room(name: str, results: Layouts, outs: Layouts) -> None:
    for result, out in zip(results, outs, strict=True):
        if result is not out:
            error = DTypeError if result.shape == out.shape else ShapeError
            raise error(f"The result of {name} is {result}, so out= can't be {out}.")


def as_counts(counts: Any, size: int) -> tuple[int, ...]:
    rows = as_integers(counts)
    if len(rows) != size or min(rows) < 0:
        raise ShapeError(
            f"counts= needs a number of rows for each of {size} ranks, not {list(rows)}."
        )
    return rows


def as_op(op: object) -> str:
    if not (isinstance(op, str) and op in OPS):
        raise UsageError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}.")
    return op


def as_rank(name: str, value: object, size: int) -> int:
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and 0 <= value < size:
        return operator.index(value)
    raise UsageError(f"{name} must be a rank of the group, from 0 to {size - 1}, not {value!r}.")


@attrs.define
class CollectiveRequest:
    """The buffers of a call."""

    name: str
    intake: Operands
    operands: list[Buffer] = attrs.field(factory=list)
    counts: Any = None  # Numbers, or a buffer of them.
    outs: list[Buffer] | None = None
    like: list[Layout] | None = None  # What a broadcast's receiver says that it expects.
    count: int = 1  # Of its results.
    several: bool = False  # Whether they are a tuple.

    def take_operands(self, role: Role, args: Sequence[object]) -> None:
        self.several = len(args) > 1
        if len(args) == 1 and isinstance(args[0], list | tuple) and _holds_buffers(args[0]):
            args, self.several = args[0], True
        if any(isinstance(arg, str) for arg in args):
            raise DTypeError(f"{self.name} takes its op by keyword, as in op='sum'.")
        if self.several and role.kind not in (ALL_REDUCE, REDUCE, BROADCAST):
            raise DTypeError(f"{self.name} takes one buffer, and all else by keyword.")
        self.count = len(args) or 1
        missing = not args or any(arg is None for arg in args)
        if role.sends:
            if missing:
                raise DTypeError(f"{self.name} needs a buffer or an array to send.")
            self.operands = [self.buffer(arg) for arg in args]
        elif role.kind is BROADCAST and not missing:
            layouts = [self.buffer(arg).layout for arg in args]
            known = [packed(layout) for layout in layouts if layout is not None]
            self.like = known if len(known) == len(args) else None

    def take_outs(self, out: Any) -> None:
        outs = list(out) if isinstance(out, list | tuple) else [out]
        count = self.count
        if len(outs) != count:
            raise UsageError(f"out= has {len(outs)} buffers, but {self.name} gives {count} here.")
        for each in outs:
            self.stream.context.require(each, "out=", True)
        if count > 1 and any(outs[a].layout and outs[b].layout for a, b in _overlapping(outs)):
            raise UsageError(f"The outputs of {self.name} must not share memory.")
        self.outs = outs

    def take_counts(self, counts: object, size: int) -> None:
        computed = isinstance(counts, Buffer | Task)
        self.counts = self.buffer(counts) if computed else as_counts(counts, size)

    def buffer(self, arg: object) -> Buffer:
        return self.intake.buffer(arg, f"An operand of {self.name}")

    @property
    def stream(self) -> BaseStream:
        return self.intake.stream

    @property
    def site(self) -> Site:
        return self.intake.site

    def aliased(self, kind: Kind) -> Sequence[int]:
        """The positions of the operands that a result might overwrite before they are read."""
        if self.outs is None or not self.operands:
            return ()
        count = len(self.operands)
        in_place = kind in (ALL_REDUCE, REDUCE, BROADCAST)
        if in_place and all(map(Buffer.is_same, self.operands, self.outs)):
            return ()
        pairs = _overlapping([*self.operands, *self.outs])
        return sorted({first for first, second in pairs if first < count <= second})


def _holds_buffers(values: Sequence[object]) -> bool:
    return any(isinstance(value, Buffer | Task) for value in values)


def _overlapping(buffers: Sequence[Buffer]) -> Iterator[tuple[int, int]]:
    """The positions of the pairs that may share memory, the lower first."""
    extents = []
    for position, buffer in enumerate(buffers):
        layout, offset = buffer.layout, buffer.offset
        low, high = (layout.low, layout.high) if layout else (-math.inf, math.inf)
        extents.append((id(buffer.lease), offset + low, offset + high, position))
    extents.sort()
    for index, (lease, _, high, first) in enumerate(extents):
        for later in range(index + 1, len(extents)):
            other_lease, low, _, second = extents[later]
            if other_lease != lease or low >= high:
                break
            if may_overlap(buffers[first], buffers[second]):
                yield min(first, second), max(first, second)
