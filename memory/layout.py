"""How an array lies in memory, and how its copies are to."""

from typing import Any

from millstream.memory.core import Layout as Layout
from millstream.memory.core import layout_of as layout_of
from millstream.memory.spec import DType, Shape


def memory_order(shape: Shape, strides: Shape) -> Shape:
    """The axes, from the outermost in memory to the innermost."""
    long = [axis for axis, length in enumerate(shape) if length > 1]
    ordered = iter(sorted(long, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ordered) if length > 1 else axis for axis, length in enumerate(shape))


def dense(shape: Shape, dtype: DType, order: Shape) -> Layout:
    """The layout with no gaps whose axes lie in this order, the outermost first."""
    strides, stride = [0] * len(shape), dtype.itemsize
    for axis in reversed(order):
        strides[axis] = stride
        stride *= shape[axis]
    return layout_of(shape, dtype, tuple(strides))


def layout_like(array: Any, dtype: DType | None = None) -> Layout:
    """The layout of a copy of an array or a layout, which keeps its order as NumPy's "K" does."""
    shape, dtype = array.shape, array.dtype if dtype is None else dtype
    if len(shape) < 2 or (array.row_major if type(array) is Layout else array.flags.c_contiguous):
        return layout_of(shape, dtype)
    return dense(shape, dtype, memory_order(shape, array.strides))


def compacted(layout: Layout, shape: Shape) -> Layout:
    """A layout of this shape that takes little room, and has gaps, repeats and reversed axes just
    where the other has. So NumPy takes the same ways through both."""
    strides, step, extent = [0] * len(shape), layout.dtype.itemsize, layout.dtype.itemsize
    for axis in reversed(memory_order(layout.shape, layout.strides)):
        stride, length = layout.strides[axis], layout.shape[axis]
        if stride and length > 1:
            if abs(stride) != extent:
                step += layout.dtype.itemsize
            strides[axis], extent = step if stride > 0 else -step, abs(stride) * length
            step *= shape[axis]
    return layout_of(shape, layout.dtype, tuple(strides))
