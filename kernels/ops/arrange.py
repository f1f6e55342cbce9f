"""Ops that copy an array's elements to other places."""

from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Viewing
from millstream.kernels.ops.computed import computed
from millstream.memory import views
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout, layout_of
from millstream.memory.outline import Outline
from millstream.memory.read_only import AS_IN_NUMPY
from millstream.memory.spec import Shape, Spec, as_integers, as_shape

__all__ = [
    "broadcast_to",
    "diag",
    "diagonal",
    "pad",
    "roll",
    "sliding_window_view",
    "tril",
    "triu",
]


_VIEWED: dict[str, Any] = {"inline": True, "scalars": False, "model": None}


@computed(np.broadcast_to, Viewing, **_VIEWED)
def broadcast_to(array: Spec, shape: Any) -> Spec:
    lengths = as_shape(shape)
    rules.check_broadcasts(array.shape, lengths)
    return Spec(lengths, array.dtype)


@broadcast_to.views
def _broadcast(array: Buffer, *, shape: Any) -> Buffer:
    lengths = as_shape(shape)

    def step(layout: Layout) -> views.Moved:
        rules.check_broadcasts(layout.shape, lengths)
        return views.broadcast(layout, lengths)

    view = array.view_as(step, Outline(array.outline().dtype, len(lengths), False))
    view.scalar = False
    return _locked(view)


def _locked(view: Buffer) -> Buffer:
    view.read_only = view.read_only or AS_IN_NUMPY
    return view


@computed(np.roll, inline=True, scalars=False)
def roll(a: Spec, shift: object, axis: object = None) -> Shape:
    return a.shape


def _widths(pad_width: Any, ndim: int) -> Any:
    """How many elements go before and after each axis, as an array with a row for each."""
    if isinstance(pad_width, dict):
        named = {rules.positive_axis(rules.integer(k), ndim): v for k, v in pad_width.items()}
        pad_width = [_widths(named.get(axis, 0), 1)[0] for axis in range(ndim)]
    try:
        widths = np.broadcast_to(pad_width, (ndim, 2))
    except ValueError:
        raise ShapeError(
            "pad_width must be one number, a pair (before, after), or such a pair for each axis."
        ) from None
    if widths.dtype.kind not in "iu":
        raise DTypeError(f"pad_width must hold ints, unlike {pad_width!r}.")
    if (widths < 0).any():
        raise ShapeError("pad_width can't be negative. To shorten an axis, slice it.")
    return widths


def _pad(array: Any, pad_width: Any, **options: Any) -> Any:
    """NumPy refuses the options of other modes even as None, and before 2.4 it takes no dict."""
    if isinstance(pad_width, dict):
        pad_width = _widths(pad_width, np.ndim(array))
    given = {name: value for name, value in options.items() if value is not None}
    return np.pad(array, pad_width, **given)


def _padded(array: Any, **options: Any) -> Any:
    return np.pad(array, 1)


@computed(_pad, trial={"pad_width": 0}, model=_padded, scalars=False)
def pad(
    array: Spec,
    pad_width: object,
    mode: object = "constant",
    *,
    constant_values: object = None,
    end_values: object = None,
    stat_length: object = None,
    reflect_type: object = None,
) -> Shape:
    if callable(mode):
        raise DTypeError("mode= takes a name. To pad by a function, call it inside an @ms.kernel.")
    axes = list(zip(array.shape, _widths(pad_width, array.ndim).sum(1).tolist(), strict=True))
    if mode not in ("constant", "empty") and any(added and not length for length, added in axes):
        raise ShapeError(f"An empty axis has no values to pad with in mode {mode!r}.")
    return tuple(map(sum, axes))


def _windows(x: Layout, window_shape: Any, axis: Any) -> Layout:
    windows, ndim = as_shape(window_shape), len(x.shape)
    axes = range(ndim) if axis is None else as_integers(axis)
    if len(windows) != len(axes):
        raise ShapeError(f"window_shape needs a length for each of {len(axes)} axes. Pass axis=.")
    shape = list(x.shape)
    for each, window in zip(axes, windows, strict=True):
        if shape[rules.positive_axis(each, ndim)] < window:
            raise ShapeError(f"A window of {window} is longer than axis {each}.")
        shape[each] -= window - 1
    return layout_of((*shape, *windows), x.dtype, (*x.strides, *(x.strides[each] for each in axes)))


@computed(np.lib.stride_tricks.sliding_window_view, Viewing, **_VIEWED)
def sliding_window_view(x: Spec, window_shape: object, axis: object = None) -> Spec:
    return _windows(rules.as_layout(x), window_shape, axis).spec


@sliding_window_view.views
def _sliding(x: Buffer, *, window_shape: Any, axis: Any = None) -> Buffer:
    windows, axes = as_shape(window_shape), rules.optional_axes(axis)
    return _locked(x.view_by(lambda layout: (_windows(layout, windows, axes), 0), len(windows)))


def diagonal_of(a: Layout, offset: object, axis1: object, axis2: object) -> views.Moved:
    if len(a.shape) < 2:
        raise ShapeError("A diagonal needs at least two axes.")
    offset = rules.integer(offset, "The offset")
    down, across = rules.positive_axes((axis1, axis2), len(a.shape))
    row, column = max(0, -offset), max(0, offset)
    length = max(0, min(a.shape[down] - row, a.shape[across] - column))
    others = [axis for axis in range(len(a.shape)) if axis not in (down, across)]
    shape = (*(a.shape[axis] for axis in others), length)
    strides = (*(a.strides[axis] for axis in others), a.strides[down] + a.strides[across])
    view = layout_of(shape, a.dtype, strides)
    return view, row * a.strides[down] + column * a.strides[across] if view.size else 0


@computed(np.diagonal, Viewing, **_VIEWED)
def diagonal(a: Spec, offset: object = 0, axis1: object = 0, axis2: object = 1) -> Spec:
    return diagonal_of(rules.as_layout(a), offset, axis1, axis2)[0].spec


@diagonal.views
def _diagonal(a: Buffer, *, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Buffer:
    numbers = as_integers((offset, axis1, axis2))
    return _locked(a.view_by(lambda layout: diagonal_of(layout, *numbers), -1))


@computed(np.diag, Viewing, **_VIEWED)
def diag(v: Spec, k: object = 0) -> Spec:
    if v.ndim == 1:
        return Spec((v.size + abs(rules.integer(k, "k")),) * 2, v.dtype)
    if v.ndim != 2:
        raise ShapeError("It takes a vector or a matrix. For more axes, use diagonal().")
    return diagonal_of(rules.as_layout(v), k, 0, 1)[0].spec


@diag.views
def _diag(v: Buffer, *, k: object = 0) -> Buffer | None:
    return diagonal(v, k) if v.outline().ndim == 2 else None


def _triangle(m: Spec, k: object = 0) -> Shape:
    return m.shape * 2 if m.ndim == 1 else m.shape


tril = computed(np.tril, name="tril", inline=True)(_triangle)
triu = computed(np.triu, name="triu", inline=True)(_triangle)
