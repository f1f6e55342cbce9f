"""Reductions that skip NaNs, medians, quantiles and histograms."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, Op, Route, Routed, op
from millstream.kernels.ops.computed import by_numpy, computed
from millstream.kernels.ops.reductions import reduced_shape
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.spec import Shape, Spec

__all__ = [
    "cumulative_prod",
    "cumulative_sum",
    "histogram",
    "median",
    "nanargmax",
    "nanargmin",
    "nancumprod",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmedian",
    "nanmin",
    "nanpercentile",
    "nanprod",
    "nanquantile",
    "nanstd",
    "nansum",
    "nanvar",
    "percentile",
    "quantile",
]


def _untyped(a: Spec, axis: object = None, out: object = None, *, keepdims: bool = False) -> Shape:
    return reduced_shape(a, rules.optional_axes(axis), keepdims)


def _typed(
    a: Spec, axis: object = None, dtype: object = None, out: object = None, keepdims: bool = False
) -> Shape:
    return _untyped(a, axis, keepdims=keepdims)


def _spread(
    a: Spec,
    axis: object = None,
    dtype: object = None,
    out: object = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Shape:
    return _untyped(a, axis, keepdims=keepdims)


def _ranked(
    a: Spec,
    q: Spec,
    axis: object = None,
    out: object = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Shape:
    return q.shape + _untyped(a, axis, keepdims=keepdims)


@functools.wraps(_ranked)
def _ranked_without_nans(a: Spec, q: Spec, **options: Any) -> Shape:
    """For an empty array, NumPy gives one NaN however many quantiles are asked for."""
    return _ranked(a, q, **options)[0 if a.size else q.ndim :]


def _running(a: Spec, axis: object = None, dtype: object = None, out: object = None) -> Shape:
    return a.shape if axis is not None and a.ndim else (a.size,)


def _cumulative(
    x: Spec, *, axis: object = None, dtype: object = None, include_initial: bool = False
) -> Shape:
    if axis is None and x.ndim > 1:
        raise ShapeError("An array with several axes needs axis=.")
    shape = list(x.shape or (1,))
    shape[rules.positive_axis(rules.optional_axis(axis) or 0, len(shape))] += bool(include_initial)
    return tuple(shape)


def _op(function: Callable[..., Any], rule: Callable[..., Shape], **options: Any) -> Op[Buffer]:
    return computed(function, name=function.__name__, casts_out=True, **options)(rule)


nansum = _op(np.nansum, _typed)
nanprod = _op(np.nanprod, _typed)
nanmean = _op(np.nanmean, _typed)
nanvar = _op(np.nanvar, _spread, trial={"ddof": 0})
nanstd = _op(np.nanstd, _spread, trial={"ddof": 0})
nanmax = _op(np.nanmax, _untyped)
nanmin = _op(np.nanmin, _untyped)
nanargmax = _op(np.nanargmax, _untyped)
nanargmin = _op(np.nanargmin, _untyped)
nancumsum = _op(np.nancumsum, _running)
nancumprod = _op(np.nancumprod, _running)
cumulative_sum = _op(np.cumulative_sum, _cumulative)
cumulative_prod = _op(np.cumulative_prod, _cumulative)
median = _op(np.median, _untyped)
nanmedian = _op(np.nanmedian, _untyped)
quantile = _op(np.quantile, _ranked)
nanquantile = _op(np.nanquantile, _ranked_without_nans)
percentile = _op(np.percentile, _ranked)
nanpercentile = _op(np.nanpercentile, _ranked_without_nans)


def _histogram_arguments(*operands: object, bins: int | str | None, density: bool) -> Call:
    return operands, {"bins": bins, "density": density}


def _histogram(a: Any, low: Any, high: Any, edges: Any, weights: Any, **options: Any) -> Any:
    if edges is not None:
        options["bins"] = edges
    return np.histogram(a, range=None if low is None else (low, high), weights=weights, **options)


def _binned(
    a: Spec, low: Any, high: Any, edges: Any, weights: Any, *, bins: int, density: bool
) -> list[Shape]:
    if weights is not None and weights.shape != a.shape:
        raise ShapeError("The weights must have the shape of the values.")
    if low is not None and (low.ndim or high.ndim):
        raise ShapeError("range= takes two single numbers.")
    if edges is None and bins < 1:
        raise ShapeError(f"There must be at least one bin, not {bins}.")
    if edges is not None and (edges.ndim != 1 or not edges.size):
        raise ShapeError("bins= takes an int, the name of a method, or the edges along one axis.")
    count = bins if edges is None else edges.size - 1
    return [(count,), (count + 1,)]


_with_bins = by_numpy(
    "histogram",
    _histogram,
    _histogram_arguments,
    _binned,
    required=1,
    outputs=2,
    model=None,
    trial={"bins": 1},
)


def _infer_estimated(a: Any, *ends: Any, bins: str, density: bool) -> tuple[Spec, Spec]:
    """Gets the operands' values, since they decide how many bins there are."""
    edges = np.histogram_bin_edges(a, bins, ends or None)
    counts = Spec((edges.size - 1,), "float64" if density else rules.INDEX)
    return counts, Spec(edges.shape, edges.dtype)


@op(
    _histogram_arguments,
    _infer_estimated,
    name="histogram",
    required=1,
    outputs=2,
    values=(0, 1, 2),
    inline=False,
    can_fail=True,
    casting="same_kind",
)
def _with_method(*specs: Spec, out: object, bins: str, density: bool) -> Plan:
    def run(a: Any, *ends: Any, out: Any) -> None:
        out[0][...], out[1][...] = np.histogram(a, bins, ends or None, density)

    return Plan(run)


class _RoutedPair(Routed):
    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **keywords: Any) -> tuple[Buffer, Buffer]: ...  # type: ignore[override]


@_RoutedPair
def histogram(
    a: object, bins: Any = 10, range: Any = None, density: object = None, weights: object = None
) -> Route:
    """`numpy.histogram`. If `bins` names a method, the shapes are dynamic."""
    ends = () if range is None else tuple(range)
    if range is not None and len(ends) != 2:
        raise ShapeError("range= takes a pair: the lowest value and the highest.")
    if isinstance(bins, str):
        if weights is not None:
            raise DTypeError("No method chooses bins for weighted values. Pass bins= an int.")
        return _with_method, (a, *ends), {"bins": bins, "density": bool(density)}
    count, edges = (rules.integer(bins, "bins"), None) if np.isscalar(bins) else (None, bins)
    operands = a, *(ends or (None, None)), edges, weights
    return _with_bins, operands, {"bins": count, "density": bool(density)}
