"""The keys of advanced indexing.

A key is split into its arrays, which are operands, and a pattern that has `ARRAY` in their places.
"""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from millstream.base.errors import BoundsError, DTypeError, ShapeError
from millstream.kernels.ops import rules
from millstream.memory import views
from millstream.memory.buffer import Buffer
from millstream.memory.layout import layout_of
from millstream.memory.spec import Shape, Spec
from millstream.streams.task import Task

ARRAY = "array"
Pattern: TypeAlias = tuple[Any, ...]


class BadKeyError(DTypeError, IndexError):
    """Something that can't index was used to. NumPy's callers expect an `IndexError` here."""


def split(key: object) -> tuple[Pattern, list[Any]]:
    pattern: list[Any] = []
    arrays: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if (basic := views.basic_key((item,))) is not None:
            pattern += basic
            continue
        item = rules.as_indices(item)
        if not isinstance(item, Buffer | Task | np.ndarray | bool | np.bool_):
            raise _bad_key(repr(item))
        pattern.append(ARRAY)
        arrays.append(item)
    return tuple(pattern), arrays


def join(pattern: Pattern, arrays: Sequence[object]) -> tuple[Any, ...]:
    remaining = iter(arrays)
    return tuple([next(remaining) if item == ARRAY else item for item in pattern])


def _bad_key(found: str) -> BadKeyError:
    return BadKeyError(
        f"A buffer can't be indexed by {found}. A key holds ints, slices, None, ..., and buffers, "
        "arrays or lists of integers or booleans."
    )


def selected_shape(x: Spec, pattern: Pattern, arrays: Sequence[Spec]) -> Shape:
    """The shape of `x[key]`. With masks in the key, the largest that it can be."""
    items = join(pattern, arrays)
    # Slices in the arrays' places make a basic key, which checks the rest and sizes its axes.
    basic = [part for item in items for part in _as_basic(item)]
    view, _ = views.index(layout_of(x.shape, x.dtype), tuple(basic))
    spare = len(view.shape) - sum(not isinstance(item, int | EllipsisType) for item in basic)

    kept: list[int] = []
    integers: list[Shape] = []
    masks: list[int] = []
    places: list[int] = []  # Of the arrays and ints, in the key.
    axis = start = 0
    for place, item in enumerate(items):
        if not isinstance(item, Spec | int):
            count = spare if item is ... else 1
            kept += view.shape[axis : axis + count]
            axis += count
            continue
        start = start if places else len(kept)
        places.append(place)
        if isinstance(item, Spec) and item.dtype.kind == "b":
            if item.shape != (covered := view.shape[axis : axis + item.ndim]):
                raise BoundsError(f"A mask of shape {item.shape} can't index axes of {covered}.")
            masks.append(item.size)
            axis += item.ndim
        elif isinstance(item, Spec):
            integers.append(item.shape)
            axis += 1
    kept += view.shape[axis:]
    # The arrays' axes stand where the arrays did if those are adjacent, and otherwise first.
    if places and places[-1] - places[0] >= len(places):
        start = 0
    return (*kept[:start], *_index_shape(integers, masks), *kept[start:])


def _as_basic(item: object) -> list[Any]:
    if not isinstance(item, Spec):
        return [item]
    if item.dtype.kind not in "biu":
        raise _bad_key(f"an array of {item.dtype}")
    return [slice(None)] * (item.ndim if item.dtype.kind == "b" else 1)


def _index_shape(integers: list[Shape], masks: list[int]) -> Shape:
    try:
        shape = rules.broadcast(*integers)
    except ShapeError as error:
        raise BoundsError(str(error)) from None
    if masks and shape[-1:] in ((), (1,)):
        return (*shape[:-1], max(masks))
    return shape
