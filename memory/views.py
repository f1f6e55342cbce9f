"""The arithmetic of views. Each function gives a new layout, and how far its start has moved."""

import math
import operator
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from millstream.base.errors import BoundsError, DTypeError, ShapeError
from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import Shape

Moved: TypeAlias = tuple[Layout, int]
Step: TypeAlias = Callable[[Layout], Moved]
BasicKey: TypeAlias = tuple[int | slice | EllipsisType | None, ...]


def basic_key(key: object) -> BasicKey | None:
    """`key` as a tuple if it selects a view, or None if it holds arrays and so needs a copy."""
    items: list[int | slice | EllipsisType | None] = []
    for item in key if isinstance(key, tuple) else (key,):
        if item is None or isinstance(item, slice | EllipsisType):
            items.append(item)
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            items.append(operator.index(item))
        else:
            return None
    return tuple(items)


def is_run(key: BasicKey) -> bool:
    """Whether the key takes one stretch of rows, so that what was contiguous stays so."""
    return len(key) == 1 and not (isinstance(key[0], slice) and key[0].step not in (None, 1))


def axes_added(key: BasicKey) -> int:
    return sum((item is None) - isinstance(item, int) for item in key)


def whole(layout: Layout) -> Moved:
    return layout, 0


def at_least_1d(layout: Layout) -> Moved:
    return (layout, 0) if layout.shape else index(layout, (None,))


def indexing(key: BasicKey) -> Step:
    return lambda layout: index(layout, key)


def index(layout: Layout, key: BasicKey) -> Moved:
    shape: list[int] = []
    strides: list[int] = []
    moved = axis = 0
    for item in _spell_out(key, layout):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        length, stride = layout.shape[axis], layout.strides[axis]
        if isinstance(item, slice):
            chosen = _slice(item, length)
            shape.append(len(chosen))
            strides.append(stride * chosen.step)
            moved += stride * chosen.start
        elif -length <= item < length:
            moved += stride * (item % length)
        else:
            raise BoundsError(f"Index {item} is out of bounds for axis {axis} of {layout}.")
        axis += 1
    view = layout_of(tuple(shape), layout.dtype, tuple(strides))
    return view, moved if view.size else 0


def _slice(item: slice, length: int) -> range:
    try:
        return range(length)[item]
    except TypeError:
        raise DTypeError(f"A slice's bounds must be ints or None, unlike {item}.") from None
    except ValueError:
        raise ShapeError("A slice's step can't be zero.") from None


def _spell_out(key: BasicKey, layout: Layout) -> Iterator[int | slice | None]:
    """The key with one int or slice for each axis."""
    ellipses = key.count(...)
    spare = len(layout.shape) - (len(key) - key.count(None) - ellipses)
    if ellipses > 1:
        raise BoundsError("An index can hold only one ellipsis (...).")
    if spare < 0:
        raise BoundsError(f"Too many indices for {layout}: {key}.")
    for item in key if ellipses else (*key, ...):
        if isinstance(item, EllipsisType):
            yield from [slice(None)] * spare
        else:
            yield item


def normalize_axes(axes: Shape, ndim: int) -> Shape:
    for axis in axes:
        if not -ndim <= axis < ndim:
            raise BoundsError(f"Axis {axis} is out of bounds for {ndim} dimensions.")
    positive = tuple(axis % ndim for axis in axes)
    if len(set(positive)) < len(positive):
        raise ShapeError(f"An axis is repeated in {axes}.")
    return positive


def _pick(layout: Layout, axes: Shape) -> Moved:
    shape = tuple(layout.shape[axis] for axis in axes)
    return layout_of(shape, layout.dtype, tuple(layout.strides[axis] for axis in axes)), 0


def transpose(layout: Layout, axes: Shape | None) -> Moved:
    ndim = len(layout.shape)
    if axes is None:
        return _pick(layout, tuple(reversed(range(ndim))))
    if len(axes) != ndim:
        raise ShapeError(f"Can't transpose {layout} by {axes}: name each axis once.")
    return _pick(layout, normalize_axes(axes, ndim))


def swapaxes(layout: Layout, first: int, second: int) -> Moved:
    axes = list(range(len(layout.shape)))
    (first,), (second,) = (normalize_axes((axis,), len(axes)) for axis in (first, second))
    axes[first], axes[second] = second, first
    return _pick(layout, tuple(axes))


def flip(layout: Layout, axes: Shape | None) -> Moved:
    every = range(len(layout.shape))
    chosen = every if axes is None else normalize_axes(axes, len(every))
    return index(layout, tuple(slice(None, None, -1 if axis in chosen else 1) for axis in every))


def complex_part(layout: Layout, imaginary: bool) -> Moved:
    """The real or the imaginary halves of complex elements."""
    dtype = np.empty(0, layout.dtype).real.dtype
    moved = dtype.itemsize if imaginary and layout.size else 0
    return layout_of(layout.shape, dtype, layout.strides), moved


def broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(own in (1, full) for own, full in pairs)


def broadcast(layout: Layout, shape: Shape) -> Moved:
    """To a shape that it can be broadcast to."""
    axes = zip(layout.shape, layout.strides, strict=True)
    own = tuple(stride if length > 1 else 0 for length, stride in axes)
    return layout_of(shape, layout.dtype, (0,) * (len(shape) - len(own)) + own), 0


def squeeze(layout: Layout, axes: Shape | None) -> Moved:
    ndim = len(layout.shape)
    ones = [axis for axis, length in enumerate(layout.shape) if length == 1]
    dropped = ones if axes is None else normalize_axes(axes, ndim)
    if not set(dropped) <= set(ones):
        raise ShapeError(f"Can't squeeze axes {axes} of {layout}: only length 1 can go.")
    return _pick(layout, tuple(axis for axis in range(ndim) if axis not in dropped))


def expand_dims(layout: Layout, axes: Shape) -> Moved:
    ndim = len(layout.shape) + len(axes)
    new = normalize_axes(axes, ndim)
    return index(layout, tuple(None if axis in new else slice(None) for axis in range(ndim)))


def reshape(layout: Layout, shape: Shape) -> Moved:
    """Reshape a layout for which `can_reshape` holds."""
    shape = _fill_in(layout, shape)
    strides = None if layout.contiguous else _restride(layout, shape)
    return layout_of(shape, layout.dtype, strides), 0


def is_in_order(layout: Layout, order: str) -> bool:
    """Whether it suits this value of NumPy's `order=` as it is."""
    fortran = order in "FA" and transpose(layout, None)[0].contiguous
    return order == "K" or fortran or (order in "CA" and layout.contiguous)


def can_reshape(layout: Layout, shape: Shape) -> bool:
    """Whether strides alone can give `layout` this shape."""
    return layout.contiguous or _restride(layout, _fill_in(layout, shape)) is not None


def _fill_in(layout: Layout, shape: Shape) -> Shape:
    known = math.prod(length for length in shape if length != -1)
    filled = shape
    if shape.count(-1) == 1 and known > 0:
        filled = tuple(layout.size // known if length == -1 else length for length in shape)
    if min(filled, default=0) < 0 or math.prod(filled) != layout.size:
        raise ShapeError(f"Can't reshape {layout}, of {layout.size} elements, to {shape}.")
    return filled


def runs(layout: Layout) -> list[tuple[int, int]]:
    """The lengths and strides of the layout's evenly spaced runs, innermost first."""
    found: list[tuple[int, int]] = []
    for length, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if found and stride == found[-1][0] * found[-1][1]:
            found[-1] = (found[-1][0] * length, found[-1][1])
        elif length > 1:
            found.append((length, stride))
    return found


def _restride(layout: Layout, shape: Shape) -> Shape | None:
    """Deal each run out among the new axes. None if an axis would straddle two runs."""
    remaining = iter(runs(layout))
    left, stride = 1, 0
    strides = []
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, stride = next(remaining)
        if left % length:
            return None
        strides.append(stride)
        left, stride = left // length, stride * length
    return tuple(reversed(strides))


def out_of_bounds(index: int, length: int, axis: int) -> IndexError:
    """For an index that is known only once its task runs. The words are NumPy's."""
    return IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
