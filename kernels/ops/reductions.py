"""Ops that reduce or accumulate along axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, Op, op
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.spec import DType, Shape, Spec
from millstream.memory.views import normalize_axes

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "cumprod",
    "cumsum",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]


def _typed(
    x: object, axis: object = None, dtype: object = None, out: object = None, keepdims: bool = False
) -> Call:
    return (x,), {
        "axis": rules.optional_axes(axis),
        "dtype": rules.optional_dtype(dtype),
        "keepdims": bool(keepdims),
        "out": out,
    }


def _untyped(x: object, axis: object = None, out: object = None, keepdims: bool = False) -> Call:
    return (x,), {"axis": rules.optional_axes(axis), "keepdims": bool(keepdims), "out": out}


def _one_axis(
    x: object, axis: object = None, out: object = None, *, keepdims: bool = False
) -> Call:
    return (x,), {"axis": rules.optional_axis(axis), "keepdims": bool(keepdims), "out": out}


def _spread(
    x: object,
    axis: object = None,
    dtype: object = None,
    out: object = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Call:
    if correction is not None and ddof:
        raise UsageError("ddof= and correction= mean the same. Pass only one.")
    ddof = ddof if correction is None else correction
    if not isinstance(ddof, int | float | np.integer | np.floating):
        raise DTypeError(f"ddof must be a number, not {ddof!r}.")
    operands, attributes = _typed(x, axis, dtype, out, keepdims)
    return operands, {**attributes, "ddof": ddof}


def _axes(x: Spec, axis: Shape | int | None) -> Shape:
    if axis is None:
        return tuple(range(x.ndim))
    axes = (axis,) if isinstance(axis, int) else axis
    # NumPy lets a 0-d array be reduced along its first or last axis.
    return () if not x.ndim and axes in ((0,), (-1,)) else normalize_axes(axes, x.ndim)


def reduced_shape(x: Spec, axis: Shape | int | None, keepdims: bool) -> Shape:
    axes = _axes(x, axis)
    kept = [1 if each in axes else length for each, length in enumerate(x.shape)]
    return tuple(length for each, length in enumerate(kept) if keepdims or each not in axes)


def _reduction(
    function: Callable[..., Any],
    arguments: Callable[..., Call],
    run: Callable[..., Any] | None = None,
    *,
    needs_values: bool = False,
) -> Op[Buffer]:
    """The op of NumPy's `function`. `run` does the same with less overhead."""

    widens = arguments in (_typed, _spread)  # NumPy sums in the dtype of `out`, if that is wider.

    def infer(x: Spec, *, axis: Any, keepdims: bool, ddof: float = 0, **typed: Any) -> Spec:
        if needs_values and not math.prod(x.shape[each] for each in _axes(x, axis)):
            raise ShapeError("An axis that it reduces is empty, so there is no answer.")
        return Spec(reduced_shape(x, axis, keepdims), rules.dtype_from(function, x, **typed))

    def shape(x: Spec, *, axis: Any, keepdims: bool, **others: object) -> Shape | None:
        return None if needs_values and _is_reversed(x) else reduced_shape(x, axis, keepdims)

    def plan(x: Spec, *, out: Spec, axis: Any, **attributes: Any) -> Plan:
        chosen = run or function
        if widens and out.dtype != infer(x, axis=axis, **attributes).dtype:
            chosen = function
        if needs_values and _is_reversed(x):
            # Given `out`, NumPy 2.1 misses the last value along a reversed axis.
            chosen = _copied(function)
        return Plan(functools.partial(chosen, axis=axis if x.ndim else None, **attributes))

    plan.__doc__ = f"`numpy.{function.__name__}`."
    return op(arguments, infer, **_like(function), shape=shape, casts_out=widens)(plan)


def _is_reversed(x: Spec) -> bool:
    return bool([stride for stride in x.strides or () if stride < 0])


def _like(function: Callable[..., Any]) -> dict[str, Any]:
    def model(x: Any, *, ddof: float = 0, dtype: object = None, **attributes: Any) -> Any:
        return function(x.real, **attributes)

    return {"name": function.__name__, "casting": "same_kind", "model": model}


def _mean(x: Any, *, out: Any, axis: Shape | None, dtype: DType | None, keepdims: bool) -> None:
    if out.dtype.char in "fd" and np.size(x):
        np.add.reduce(x, axis, out.dtype, out=out, keepdims=keepdims)
        np.divide(out, np.intp(np.size(x) // out.size), out)
    else:  # Given `out`, NumPy would round the sum to its dtype before dividing.
        out[...] = np.mean(x, axis, dtype, keepdims=keepdims)


def _copied(function: Callable[..., Any]) -> Callable[..., None]:
    def run(x: Any, *, out: Any, **attributes: Any) -> None:
        out[...] = function(x, **attributes)

    return run


def _running(function: Callable[..., object]) -> Op[Buffer]:
    def arguments(x: object, axis: object = None, dtype: object = None, out: object = None) -> Call:
        dtype = rules.optional_dtype(dtype)
        return (x,), {"axis": rules.optional_axis(axis), "dtype": dtype, "out": out}

    def infer(x: Spec, *, axis: int | None, dtype: DType | None) -> Spec:
        _axes(x, axis)
        return Spec(shape(x, axis=axis), rules.dtype_from(function, x, dtype=dtype))

    def shape(x: Spec, *, axis: int | None, **others: object) -> Shape:
        return x.shape if axis is not None and x.ndim else (x.size,)

    def plan(x: Spec, *, out: Spec, axis: int | None, dtype: DType | None) -> Plan:
        return Plan(functools.partial(function, axis=axis, dtype=dtype))

    plan.__doc__ = f"`numpy.{function.__name__}`."
    return op(arguments, infer, **_like(function), shape=shape, casts_out=True)(plan)


sum = _reduction(np.sum, _typed, np.add.reduce)
prod = _reduction(np.prod, _typed, np.multiply.reduce)
mean = _reduction(np.mean, _typed, _mean)
var = _reduction(np.var, _spread)
std = _reduction(np.std, _spread)
max = amax = _reduction(np.max, _untyped, np.maximum.reduce, needs_values=True)
min = amin = _reduction(np.min, _untyped, np.minimum.reduce, needs_values=True)
argmax = _reduction(np.argmax, _one_axis, needs_values=True)
argmin = _reduction(np.argmin, _one_axis, needs_values=True)
all = _reduction(np.all, _untyped)
any = _reduction(np.any, _untyped)
count_nonzero = _reduction(np.count_nonzero, _untyped, _copied(np.count_nonzero))
cumsum = _running(np.cumsum)
cumprod = _running(np.cumprod)
