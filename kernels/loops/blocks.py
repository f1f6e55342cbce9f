"""The fallback for work that has no loop: plain calls, on matching blocks of the arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from millstream.memory.layout import memory_order
from millstream.memory.spec import DType, Shape
from millstream.streams.engine.core import Node

BLOCK_BYTES = 128 << 10
"""A few arrays of this size fit a core's second-level cache."""

SHARED_BLOCK_BYTES = 512 << 10
"""With less, threads would queue for the GIL."""


class Member(NamedTuple):
    """`function(*operands, out=out)`, by their positions among the values and the temporaries."""

    function: Callable[..., object]
    operands: Sequence[int]
    out: int
    blame: Callable[[BaseException], None] | None = None


class Calls:
    """The arrays among the values all have this shape. A temporary is only ever one block."""

    nanoseconds = math.inf

    def __init__(
        self,
        members: Sequence[Member],
        values: Sequence[Any],
        temporaries: Sequence[DType],
        shape: Shape,
        elements: int,
    ) -> None:
        self._members, self._values, self._temporaries = members, values, temporaries
        axis = next((at for at in range(len(shape)) if math.prod(shape[at + 1 :]) <= elements), 0)
        self._outer, self._inner = shape[:axis], shape[axis + 1 :]
        self._length = shape[axis] if shape else 1
        self._cuts = -(-self._length // (elements // math.prod(self._inner)))
        self.tiles = math.prod(self._outer) * self._cuts

    @classmethod
    def of(
        cls, function: Callable[..., object], operands: Sequence[Any], out: Any, elements: int
    ) -> Self:
        """One call of an elementwise function, with an output that is not empty."""
        values, member = [*operands, out], Member(function, range(len(operands)), len(operands))
        if not all(_may_be_cut(each, out) for each in values):
            return cls([member], values, (), (), 1)
        order = memory_order(out.shape, out.strides)
        for position, each in enumerate(values):
            if type(each) is np.ndarray:
                full = each if each.shape == out.shape else np.broadcast_to(each, out.shape)
                values[position] = full.transpose(order)
        return cls([member], values, (), values[-1].shape, elements)

    def run_tiles(
        self, origins: object, node: Node | None, start: int, stop: int
    ) -> list[tuple[int, int]]:
        for tile in range(start, stop):
            if node is not None and node.cancel_requested:
                break
            row, cut = divmod(tile, self._cuts)
            low, high = (self._length * each // self._cuts for each in (cut, cut + 1))
            pieces = list(self._values)
            if self.tiles > 1:
                outer = np.unravel_index(row, self._outer) if self._outer else ()
                key: Any = *outer, slice(low, high)
                pieces = [each[key] if type(each) is np.ndarray else each for each in pieces]
            pieces += [np.empty((high - low, *self._inner), each) for each in self._temporaries]
            for function, operands, out, blame in self._members:
                try:
                    function(*[pieces[each] for each in operands], out=pieces[out])
                except Exception as error:
                    if blame is not None:
                        blame(error)
                    raise
        return []

    def report(self, number: int, errors: int) -> None:
        """NumPy has reported them, as it went."""


def in_blocks(
    function: Callable[..., object], operands: Sequence[Any], out: Any, least: int = 1
) -> None:
    """On this thread, so that several passes find their block in cache. It has `least` elements."""
    elements = max(least, BLOCK_BYTES // out.itemsize)
    if out.size <= elements:
        function(*operands, out=out)
    else:
        calls = Calls.of(function, operands, out, elements)
        calls.run_tiles(None, None, 0, calls.tiles)


def with_scratch(step: Callable[..., object], dtype: DType, spares: int) -> Callable[..., None]:
    """A function for `in_blocks` that calls `step(x, out, *scratch)`, with all those in `dtype`."""

    def run(x: Any, *, out: Any) -> None:
        out = np.atleast_1d(out)
        x = np.asarray(x, dtype)
        target = out if out.dtype == dtype else np.empty(out.shape, dtype)
        with np.errstate(all="ignore"):
            full = x if x.shape == out.shape else np.broadcast_to(x, out.shape)
            step(full, target, *np.empty((spares, *out.shape), dtype))
            if target is not out:
                out[...] = target

    return run


def _may_be_cut(operand: Any, out: Any) -> bool:
    if type(operand) is not np.ndarray:
        return True
    if operand.dtype.kind == "c" and not operand.flags.c_contiguous:
        return False  # NumPy's last bits then depend on how it is cut.
    # One block must not overwrite what another has yet to read.
    is_apart = operand is out or not np.may_share_memory(operand, out)
    return is_apart or bool(operand.__array_interface__ == out.__array_interface__)
