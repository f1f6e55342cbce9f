"""Cutting elementwise work into blocks."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.memory.layout import Layout, layout_of, memory_order
from millstream.memory.spec import Shape
from millstream.streams.engine import helpers
from millstream.streams.engine.core import Executor, Node
from millstream.tracing.record.records import Label

Key = tuple[int | slice, ...]

Axis = tuple[int, Shape]
"""A length, and each of some arrays' stride along it."""

SHARED_BYTES = 8 << 20
"""Reading and writing this much takes several times as long as waking a worker does."""

_BLOCK_BYTES = 1 << 20

# These keep up with the cache. The other ops compute for many times as long.
_STREAMING = frozenset(
    {
        *("absolute", "add", "astype", "clip", "copy", "copyto", "divide", "equal", "greater"),
        *("greater_equal", "less", "less_equal", "maximum", "minimum", "multiply", "negative"),
        *("not_equal", "relu", "sqrt", "square", "subtract", "bitwise_and", "bitwise_or"),
    }
)


def effort(label: Label) -> int:
    """A guess at an elementwise launch's time, as the bytes that a copy could move in it."""
    return label.nbytes if label.name in _STREAMING else 8 * label.nbytes


def align(layouts: Sequence[Layout], shape: Shape) -> list[Layout]:
    """The layouts broadcast to `shape`, with as few axes as they can all be walked by.

    The axes come in the order that they have in the memory of the last that repeats no element.
    """
    axes = axes_of(layouts, shape)
    full = [at for at, each in enumerate(layouts) if each.shape == shape and not each.repeats]
    if full:
        axes.sort(key=lambda axis: -abs(axis[1][full[-1]]))
    axes = merged(axes)
    lengths = tuple(length for length, _ in axes)
    return [
        layout_of(lengths, layout.dtype, tuple(strides[position] for _, strides in axes))
        for position, layout in enumerate(layouts)
    ]


def axes_of(layouts: Sequence[Layout], shape: Shape) -> list[Axis]:
    columns = [_broadcast_strides(layout, shape) for layout in layouts]
    return [(length, tuple(strides)) for length, *strides in zip(shape, *columns, strict=True)]


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """As few axes as walk the same elements in the same order."""
    fewer: list[Axis] = []
    for length, strides in axes:
        if length == 1:
            continue
        if fewer and fewer[-1][1] == tuple(stride * length for stride in strides):
            fewer[-1] = fewer[-1][0] * length, strides
        else:
            fewer.append((length, strides))
    return fewer


def _broadcast_strides(layout: Layout, shape: Shape) -> Shape:
    axes = zip(layout.shape, layout.strides, strict=True)
    own = tuple(stride if length > 1 else 0 for length, stride in axes)
    return (0,) * (len(shape) - len(own)) + own


def cutting(shape: Shape, elements: int) -> tuple[int, int]:
    """The axis to cut along for blocks of about this many elements, and their length on it."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= elements)
    return axis, elements // math.prod(shape[axis + 1 :])


def cut(shape: Shape, elements: int) -> list[tuple[Key, Shape]]:
    """The index and shape of each block, of about this many elements, in C order."""
    axis, rows = cutting(shape, elements)
    length, inner = shape[axis], shape[axis + 1 :]
    return [
        ((*outer, slice(start, start + rows)), (min(rows, length - start), *inner))
        for outer in itertools.product(*map(range, shape[:axis]))
        for start in range(0, length, rows)
    ]


def spread(
    arity: int, out: Layout, label: Label, executor: Executor
) -> Callable[..., object] | None:
    """What runs a launch of a divisible plan on the free workers, if that can pay."""
    threads = helpers.most_threads(executor)
    if threads == 1 or effort(label) < SHARED_BYTES or out.size <= 1:
        return None
    # Blocks are large, since one pass has no use for the cache, but enough to share evenly.
    elements = max(1, min(_BLOCK_BYTES // out.dtype.itemsize, out.size // (4 * threads)))
    shape, order = out.shape, memory_order(out.shape, out.strides)
    keys = [key for key, _ in cut(tuple(shape[axis] for axis in order), elements)]

    def launch(
        node: Node, run: Callable[..., object], arrays: Sequence[object], out: object
    ) -> object:
        operands = arrays[:arity]
        if any(_straddles(each, out) for each in operands):
            run(*operands, out=out)  # Only NumPy's own copy of the whole makes that safe.
            return None
        *full, out = [_broadcast(each, shape, order) for each in (*operands, out)]

        def job(thread: int, block: int) -> None:
            key = keys[block]
            run(*[each[key] if type(each) is np.ndarray else each for each in full], out=out[key])

        return helpers.share(node, len(keys), job, threads=threads)

    return launch


def _broadcast(operand: object, shape: Shape, order: Shape) -> Any:
    if type(operand) is not np.ndarray:
        return operand
    return (operand if operand.shape == shape else np.broadcast_to(operand, shape)).transpose(order)


def _straddles(operand: Any, out: Any) -> bool:
    """Whether one block might overwrite what another has yet to read."""
    if operand is out or type(operand) is not np.ndarray or not np.may_share_memory(operand, out):
        return False
    return bool(operand.__array_interface__ != out.__array_interface__)
