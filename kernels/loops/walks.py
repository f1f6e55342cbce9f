"""Laying an inner loop over arrays, in the way that gives NumPy's bits."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from millstream.kernels.loops import tiles
from millstream.kernels.loops.lookup import NoLoop, Resolved, cast, machine
from millstream.kernels.loops.tiles import Axis
from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import DType, Shape

# NumPy gathers short rows into a buffer, which beats a call for each if there are many.
_SHORT_ROW, _MANY_ROWS = 16, 1024
# Guesses at times, in nanoseconds.
_CALL, _EXACT_BYTE, _INEXACT_BYTE, _PRODUCT_CALL, _PRODUCT = 10, 1 / 32, 1 / 2, 70, 1 / 16


class Place(NamedTuple):
    """Elements, `offset` bytes into their holder: a constant array, or the caller's own token."""

    holder: Any
    layout: Layout
    offset: int = 0


class Walk(NamedTuple):
    nest: "machine.Nest"
    nanoseconds: float
    name: str | None  # As for `Resolved`.
    places: Sequence[Place]
    bounds: tuple[int, int] = (0, 0)  # The length and number of the axis that it indexes.


def constant(value: Any, dtype: DType) -> Place:
    """A scalar in this dtype, if NumPy converts it without complaint."""
    if np.iscomplexobj(value) and dtype.kind != "c":
        raise NoLoop
    try:
        with np.errstate(all="raise"):
            return Place(np.array(value, dtype), layout_of((), dtype))
    except (ArithmeticError, TypeError, ValueError):
        raise NoLoop from None


def elementwise(resolved: Resolved, *places: Place, spread: bool = False) -> Walk:
    """The last place is the output. With `spread`, a repeated value is laid out in full first."""
    layouts = tuple(place.layout for place in places)
    return Walk(*_elementwise(resolved, layouts, spread), resolved.name, places)


def copy(source: Place, out: Place) -> Walk:
    return elementwise(cast(source.layout.dtype, out.layout.dtype), source, out)


@functools.lru_cache(maxsize=1024)
def _elementwise(
    resolved: Resolved, layouts: tuple[Layout, ...], spread: bool
) -> tuple["machine.Nest", float]:
    out = layouts[-1]
    if any(len(each.shape) > len(out.shape) or not each.size for each in layouts):
        raise NoLoop
    axes = sorted(tiles.axes_of(layouts, out.shape), key=lambda axis: -abs(axis[1][-1]))
    axes = tiles.merged(axes) or [(1, tuple(each.dtype.itemsize for each in layouts))]
    if not (resolved.exact or _is_numpys_path(resolved, layouts, axes)):
        raise NoLoop
    length, strides = axes[-1]
    repeated = [at for at, stride in enumerate(strides) if spread and not stride and length > 64]
    return _nest(resolved, layouts, axes, repeated)


def _is_numpys_path(resolved: Resolved, layouts: Sequence[Layout], axes: Sequence[Axis]) -> bool:
    """Whether the loop takes the path that it would from NumPy, which buffers as it sees fit."""
    *operands, out = layouts
    strides = axes[-1][1]
    varying = [at for at in range(len(operands)) if any(each[at] for _, each in axes)]
    lone = out.size == 1 and (len(operands) > 1 or operands[0].dtype.kind == "c")
    if strides[-1] != out.dtype.itemsize or lone:
        return False
    if any(at not in varying and e.dtype != resolved.dtypes[at] for at, e in enumerate(operands)):
        return False
    if len(operands) == 1 and out.dtype.kind == operands[0].dtype.kind == "f":
        return strides[0] > 0
    packed = all(strides[at] == operands[at].dtype.itemsize for at in varying)
    return packed and bool(varying) and len(axes) == 1


def _nest(
    resolved: Resolved,
    layouts: Sequence[Layout],
    axes: Sequence[Axis],
    repeated: Sequence[int] = (),
    lookup: tuple[Sequence[int], int, int] = ((), 0, 0),
) -> tuple["machine.Nest", float]:
    *outer, (length, strides) = axes
    rows = math.prod(each for each, _ in outer)
    if layouts[-1].dtype != resolved.dtypes[-1] or (length < _SHORT_ROW and rows > _MANY_ROWS):
        raise NoLoop
    conversions = {
        at: (cast(layout.dtype, dtype).loop, dtype.itemsize)
        for at, (layout, dtype) in enumerate(zip(layouts, resolved.dtypes, strict=True))
        if layout.dtype != dtype or (at in repeated and dtype.itemsize <= 8)
    }
    nest = machine.Nest(resolved.loop, len(strides), [length], strides, outer, conversions, lookup)
    nbytes = length * max(dtype.itemsize for dtype in resolved.dtypes)
    quick = resolved.exact and all(dtype.char in "?fd" for dtype in resolved.dtypes)
    return nest, rows * (_CALL + nbytes * (_EXACT_BYTE if quick else _INEXACT_BYTE))


def reduction(resolved: Resolved, x: Place, out: Place, axes: Shape, start: object) -> list[Walk]:
    """Fold `x` along the axes into `start`, or else into its first values, in NumPy's order."""
    kept = iter(
        n for length, n in zip(out.layout.shape, out.layout.strides, strict=True) if length > 1
    )
    found = [
        (length, (step := 0 if axis in axes else next(kept), stride, step))
        for axis, (length, stride) in enumerate(zip(x.layout.shape, x.layout.strides, strict=True))
        if length > 1
    ]
    order = tiles.merged(sorted(found, key=lambda axis: -axis[1][1]))
    steps = [strides[0] for _, strides in order if strides[0]]
    if not x.layout.size or len(order) - len(steps) != 1 or steps != sorted(steps, reverse=True):
        raise NoLoop
    if any(strides[1] <= 0 or strides[0] < 0 for _, strides in order):
        raise NoLoop
    if out.layout.dtype.kind not in "biu":
        # Before 2.3, NumPy sums a long row in pieces.
        in_pieces = not order[-1][1][0] and order[-1][0] > np.getbufsize()
        if in_pieces or x.layout.dtype != out.layout.dtype or out.layout.dtype.kind == "c":
            raise NoLoop
    if start is None:
        shape = tuple(length for length, strides in order if strides[0])
        firsts = tuple(strides[1] for _, strides in order if strides[0])
        opening = copy(_as(x, shape, firsts), _as(out, shape, tuple(steps)))
        (skipped,) = (strides[1] for _, strides in order if not strides[0])
        x = x._replace(offset=x.offset + skipped)
        order = [(length - (not strides[0]), strides) for length, strides in order]
    else:
        opening = copy(constant(start, out.layout.dtype), out)
    nest = _nest(resolved, (out.layout, x.layout, out.layout), order)
    return [opening, Walk(*nest, resolved.name and "reduce", (out, x, out))]


def indexed(
    resolved: Resolved, places: Sequence[Place], table: Place, ids: Place, axis: int
) -> Walk:
    """An elementwise loop in which the place `table` stands for `take(table, ids, axis)`."""
    shape, strides, count = table.layout.shape, table.layout.strides, len(ids.layout.shape)
    after = len(shape) - axis - 1
    taken = (*shape[:axis], *ids.layout.shape, *shape[axis + 1 :])
    first = _as(table, taken, (*strides[:axis], *(0,) * count, *strides[axis + 1 :]))
    index = _as(ids, taken, (*(0,) * axis, *ids.layout.strides, *(0,) * after))
    layouts = [(first if each is table else each).layout for each in places]
    if ids.layout.dtype != np.intp or tuple(each.dtype for each in layouts) != resolved.dtypes:
        raise NoLoop
    if not (table.layout.size and ids.layout.size and resolved.exact):
        raise NoLoop
    axes = tiles.axes_of([*layouts, index.layout], taken)
    rows = tiles.merged(axes[axis + count :]) or [(1, (*(e.dtype.itemsize for e in layouts), 0))]
    lookup = [at for at, each in enumerate(places) if each is table], shape[axis], strides[axis]
    nest = _nest(resolved, layouts, [*tiles.merged(axes[: axis + count]), *rows], (), lookup)
    return Walk(*nest, resolved.name, (*places, ids), (shape[axis], axis))


def _as(place: Place, shape: Shape, strides: Shape) -> Place:
    return place._replace(layout=layout_of(shape, place.layout.dtype, strides))


def product(resolved: Resolved, a: Place, b: Place, out: Place) -> Walk:
    nest = _product(resolved, a.layout, b.layout, out.layout)
    return Walk(*nest, resolved.name, (a, b, out))


@functools.lru_cache(maxsize=256)
def _product(resolved: Resolved, a: Layout, b: Layout, out: Layout) -> tuple["machine.Nest", float]:
    if (a.dtype, b.dtype, out.dtype) != resolved.dtypes or not (a.size and b.size):
        raise NoLoop
    # A vector is a matrix with an axis of length 1, and NumPy gives such an axis no stride.
    left, right, result = (tiles.axes_of([each], each.shape) for each in (a, b, out))
    missing = 1, (0,)
    if len(right) == 1:
        right.append(missing)
        result.append(missing)
    if len(left) == 1:
        left.insert(0, missing)
        result.insert(-1, missing)
    batches = [
        layout_of(tuple(n for n, _ in axes[:-2]), a.dtype, tuple(s for _, (s,) in axes[:-2]))
        for axes in (left, right, result)
    ]
    *outer, (count, steps) = tiles.merged(tiles.axes_of(batches, batches[-1].shape)) or [
        (1, (0, 0, 0))
    ]
    lengths = count, left[-2][0], left[-1][0], right[-1][0]
    strides = [*steps, *(s for axes in (left, right, result) for _, (s,) in axes[-2:])]
    each = _PRODUCT if out.dtype.char in "fd" else 1
    nanoseconds = batches[-1].size * (_PRODUCT_CALL + math.prod(lengths[1:]) * each)
    return machine.Nest(resolved.loop, 3, lengths, strides, outer, {}), nanoseconds
