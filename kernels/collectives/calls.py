"""What a rank asks of a collective, whether the ranks agree, and what each of them then gets.

Every collective has one form: each receiver takes a piece from each sender, and either reduces the
pieces or joins them. Ranks are named here by their *seat*, which is their place in the group.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Final, NamedTuple, TypeAlias

import attrs
import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import DType, is_bfloat16

Layouts: TypeAlias = tuple[Layout, ...]
"""Contiguous ones, which are the same object if their shapes and dtypes are equal."""

OPS: Final = ("sum", "prod", "min", "max", "mean")


@attrs.frozen(eq=False)
class Kind:
    name: str
    from_root: bool = False  # Only the root sends.
    to_root: bool = False  # Only the root receives.
    splits: bool = False  # A piece is the receiver's share of the sender's rows, not all of them.
    reduces: bool = False

    @property
    def joins(self) -> bool:
        return not (self.reduces or self.from_root or self is BARRIER)

    def sends(self, seat: int, root: int | None) -> bool:
        return seat == root if self.from_root else self is not BARRIER

    def receives(self, seat: int, root: int | None) -> bool:
        if self is TRANSFER:
            return seat != root
        return seat == root if self.to_root else self is not BARRIER


ALL_REDUCE: Final = Kind("all_reduce", reduces=True)
REDUCE: Final = Kind("reduce", to_root=True, reduces=True)
REDUCE_SCATTER: Final = Kind("reduce_scatter", splits=True, reduces=True)
BROADCAST: Final = Kind("broadcast", from_root=True)
SCATTER: Final = Kind("scatter", from_root=True, splits=True)
ALL_GATHER: Final = Kind("all_gather")
GATHER: Final = Kind("gather", to_root=True)
ALL_TO_ALL: Final = Kind("all_to_all", splits=True)
BARRIER: Final = Kind("barrier")
TRANSFER: Final = Kind("transfer", from_root=True)  # A send in seat 0, and its recv in seat 1.

KINDS: Final = {
    kind.name: kind
    for kind in (
        *(ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, SCATTER),
        *(ALL_GATHER, GATHER, ALL_TO_ALL, BARRIER, TRANSFER),
    )
}


class Call(NamedTuple):
    """One rank's side of a collective."""

    kind: Kind
    op: str | None = None
    root: int | None = None
    inputs: Layouts = ()  # Empty unless it sends.
    counts: tuple[int, ...] | None = None  # The rows for each seat. By default, as even as can be.
    outs: Layouts | None = None  # What it has room for. None if it takes whatever comes.

    def rows(self, seat: int, size: int) -> int:
        """How many of its rows it sends to `seat`."""
        shape = self.inputs[0].shape
        if not self.kind.splits:
            return shape[0] if shape else 1
        if self.counts is not None:
            return self.counts[seat]
        return shape[0] // size + (seat < shape[0] % size)

    def share(self, seat: int, size: int) -> int:
        """How many elements of its first input are for `seat`."""
        if not (self.inputs and self.inputs[0].size and self.kind.receives(seat, self.root)):
            return 0
        layout = self.inputs[0]
        if not self.kind.splits:
            return layout.size
        return layout.size // layout.shape[0] * self.rows(seat, size)

    def edges(self, size: int) -> list[int]:
        """Where in its flat input each seat's share begins, and where the last one ends."""
        layout = self.inputs[0]
        width = layout.size // layout.shape[0] if layout.size else 0
        return [0, *itertools.accumulate(self.rows(seat, size) * width for seat in range(size))]

    def check(self) -> None:
        """Raise if the call is wrong whatever its peers do."""
        name = self.kind.name
        for layout in self.inputs:
            kinds = "biuf" if self.op in ("min", "max") else "biufc"
            if self.op and accumulator(layout.dtype).kind not in kinds:
                raise DTypeError(
                    f"{name} can't take the {self.op} of {layout}. Convert it with astype()."
                )
            if self.kind.splits and not layout.shape:
                raise ShapeError(
                    f"{name} splits along axis 0, which {layout} lacks. Give it one with reshape()."
                )
            if self.counts is not None and sum(self.counts) != layout.shape[0]:
                raise ShapeError(
                    f"counts={list(self.counts)} must add up to the {layout.shape[0]} rows of "
                    f"{layout}."
                )

    def result(self, seat: int, size: int) -> Layouts:
        """What `seat` gets, given that this is a sender's call and that no pieces are joined."""
        inputs = self.inputs
        if self.kind.splits:
            inputs = (_with_rows(inputs[0], self.rows(seat, size)),)
        if self.op != "mean":
            return inputs
        return tuple(layout_of(each.shape, result_dtype(each.dtype, self.op)) for each in inputs)


def result_dtype(dtype: DType, op: str | None) -> DType:
    return np.dtype("float64") if op == "mean" and dtype.kind in "biu" else dtype


def is_half(dtype: DType) -> bool:
    return dtype.char == "e" or is_bfloat16(dtype)


def accumulator(dtype: DType) -> DType:
    """What partial results are kept in, so that half floats are rounded once, at the end."""
    return np.dtype("float32") if is_half(dtype) else dtype.newbyteorder("=")


def packed(layout: Layout) -> Layout:
    return layout if layout.contiguous else layout_of(layout.shape, layout.dtype)


def _with_rows(layout: Layout, rows: int) -> Layout:
    return layout_of((rows, *layout.shape[1:]), layout.dtype)


class Disagreement(Exception):
    """The calls can't be one collective. Its argument is what they differ in."""


def results(calls: Sequence[Call]) -> Sequence[Layouts]:
    """What each seat gets. Raises `Disagreement`."""
    if calls.count(calls[0]) == len(calls):
        return _uniform_results(calls[0], len(calls))
    _compare(calls)
    return _results(calls)


@functools.lru_cache(maxsize=256)
def _uniform_results(call: Call, size: int) -> Sequence[Layouts]:
    return _results([call] * size, uniform=True)


def _results(calls: Sequence[Call], *, uniform: bool = False) -> Sequence[Layouts]:
    first, size = calls[0], len(calls)
    kind, root = first.kind, first.root
    found: list[Layouts] = []
    for seat, call in enumerate(calls):
        if not kind.receives(seat, root):
            found.append(())
            continue
        if seat and found[-1] and not kind.splits:
            layouts = found[-1]
        elif kind.joins:
            rows = (each.rows(seat, size) for each in calls)
            layouts = (_with_rows(first.inputs[0], size * next(rows) if uniform else sum(rows)),)
        else:
            layouts = calls[root or 0].result(seat, size)
        if call.outs is not None and call.outs != layouts:
            expected = ", ".join(map(str, layouts))
            raise Disagreement(f"{_difference(call.outs, layouts)} (the result is {expected})")
        found.append(layouts)
    return found


def _compare(calls: Sequence[Call]) -> None:
    first = calls[0]
    for field in ("kind", "op", "root"):
        if any(getattr(call, field) != getattr(first, field) for call in calls):
            raise Disagreement(field)
    if first.kind.from_root:
        return
    for call in calls:
        mine, theirs = first.inputs, call.inputs
        if first.kind.joins:
            mine, theirs = (_with_rows(mine[0], 0),), (_with_rows(theirs[0], 0),)
        if mine != theirs:
            raise Disagreement(_difference(mine, theirs))
        if first.kind.reduces and first.kind.splits and call.counts != first.counts:
            raise Disagreement("counts")


def _difference(mine: Layouts, theirs: Layouts) -> str:
    if len(mine) != len(theirs):
        return "the number of buffers"
    same_shapes = all(one.shape == other.shape for one, other in zip(mine, theirs, strict=True))
    return "dtype" if same_shapes else "shape"


_SMALL_BYTES = 32 << 10
_SMALL_TOTAL_BYTES = 512 << 10  # Every rank gets all the others' small inputs.


def is_small(call: Call, size: int) -> bool:
    """Whether a transport between processes sends the call's inputs along with its description."""
    nbytes = sum(layout.nbytes for layout in call.inputs)
    return nbytes <= _SMALL_BYTES and nbytes * size <= _SMALL_TOTAL_BYTES
