"""Ops that copy an array's elements to other places."""

from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.computed import computed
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


@computed(np.broadcast_to, inline=True)
def broadcast_to(array: Spec, shape: Any) -> Spec:
    lengths = as_shape(shape)
    rules.check_broadcasts(array.shape, lengths)
    return Spec(lengths, array.dtype)


@computed(np.roll, inline=True)
def roll(a: Spec, shift: Any, axis: Any = None) -> Shape:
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


@computed(_pad, trial={"pad_width": 0})
def pad(
    array: Spec,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = None,
    end_values: Any = None,
    stat_length: Any = None,
    reflect_type: Any = None,
) -> Shape:
    if callable(mode):
        raise DTypeError("mode= takes a name. To pad by a function, call it inside an @ms.kernel.")
    axes = list(zip(array.shape, _widths(pad_width, array.ndim).sum(1).tolist(), strict=True))
    if mode not in ("constant", "empty") and any(added and not length for length, added in axes):
        raise ShapeError(f"An empty axis has no values to pad with in mode {mode!r}.")
    return tuple(map(sum, axes))


@computed(np.lib.stride_tricks.sliding_window_view, inline=True)
def sliding_window_view(x: Spec, window_shape: Any, axis: Any = None) -> Spec:
    windows = as_shape(window_shape)
    axes = range(x.ndim) if axis is None else as_integers(axis)
    if len(windows) != len(axes):
        raise ShapeError(f"window_shape needs a length for each of {len(axes)} axes. Pass axis=.")
    shape = list(x.shape)
    for each, window in zip(axes, windows, strict=True):
        if shape[rules.positive_axis(each, x.ndim)] < window:
            raise ShapeError(f"A window of {window} is longer than axis {each}.")
        shape[each] -= window - 1
    return Spec((*shape, *windows), x.dtype)


def diagonal_shape(a: Spec, offset: Any, axis1: Any, axis2: Any) -> Shape:
    if a.ndim < 2:
        raise ShapeError("A diagonal needs at least two axes.")
    return (
        np.broadcast_to(False, a.shape)
        .diagonal(rules.integer(offset, "The offset"), *rules.positive_axes((axis1, axis2), a.ndim))
        .shape
    )


@computed(np.diagonal, inline=True)
def diagonal(a: Spec, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Spec:
    return Spec(diagonal_shape(a, offset, axis1, axis2), a.dtype)


@computed(np.diag, inline=True)
def diag(v: Spec, k: Any = 0) -> Spec:
    if v.ndim == 1:
        return Spec((v.size + abs(rules.integer(k, "k")),) * 2, v.dtype)
    if v.ndim != 2:
        raise ShapeError("It takes a vector or a matrix. For more axes, use diagonal().")
    return Spec(diagonal_shape(v, k, 0, 1), v.dtype)


def _triangle(m: Spec, k: Any = 0) -> Shape:
    return m.shape * 2 if m.ndim == 1 else m.shape


tril = computed(np.tril, name="tril", inline=True)(_triangle)
triu = computed(np.triu, name="triu", inline=True)(_triangle)
