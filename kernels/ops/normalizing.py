"""Ops that rescale along axes, with PyTorch's arguments and results."""

import math
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.kernels.ops import rules
from millstream.kernels.ops.defining import Call, op
from millstream.kernels.plans import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.spec import DType, Shape, Spec, as_shape

__all__ = ["layer_norm", "log_softmax", "softmax"]


def _softmax_arguments(x: Any, dim: Any = None, dtype: Any = None, *, axis: Any = None) -> Call:
    if dim is not None and axis is not None:
        raise UsageError("dim= and axis= mean the same. Pass only one.")
    chosen = dim if axis is None else axis
    return (x,), {
        "axis": -1 if chosen is None else rules.integer(chosen),
        "dtype": rules.optional_dtype(dtype),
    }


def _infer_softmax(x: Spec, *, axis: int, dtype: DType | None) -> Spec:
    rules.positive_axis(axis, max(x.ndim, 1))
    natural = rules.floating(x)
    if dtype is not None and dtype.kind != "f":
        raise DTypeError(f"dtype= must be a floating dtype, not {dtype}.")
    return Spec(x.shape, natural if dtype is None else dtype)


@op(_softmax_arguments, _infer_softmax, casting="same_kind")
def softmax(x: Spec, *, out: Spec, axis: int, dtype: DType | None) -> Plan:
    """`exp(x)`, scaled to sum to 1 along an axis: by default the last."""

    def run(x: Any, *, out: Any) -> None:
        if out.size:
            with np.errstate(all="ignore"):
                x = np.asarray(x, rules.working(out.dtype))
                e = np.exp(x - x.max(axis, keepdims=True))
                np.divide(e, e.sum(axis, keepdims=True), out)

    return Plan(run)


@op(_softmax_arguments, _infer_softmax, casting="same_kind")
def log_softmax(x: Spec, *, out: Spec, axis: int, dtype: DType | None) -> Plan:
    """The logarithm of `softmax`, accurate where that would round to zero."""

    def run(x: Any, *, out: Any) -> None:
        if out.size:
            with np.errstate(all="ignore"):
                x = np.asarray(x, rules.working(out.dtype))
                e = x - x.max(axis, keepdims=True)
                np.subtract(e, np.log(np.exp(e).sum(axis, keepdims=True)), out)

    return Plan(run)


def _layer_norm_arguments(
    x: Any, normalized_shape: Any = None, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Call:
    if isinstance(normalized_shape, Buffer):
        raise DTypeError(
            "layer_norm's second argument is a shape. Call it as layer_norm(x, shape, weight, "
            "bias), or name weight= and bias=."
        )
    if not isinstance(eps, int | float | np.integer | np.floating):
        raise DTypeError(f"eps must be a number, not {eps!r}.")
    shape = None if normalized_shape is None else as_shape(normalized_shape)
    return (x, weight, bias), {"normalized_shape": shape, "eps": float(eps)}


def _infer_layer_norm(
    x: Spec, weight: Spec | None, bias: Spec | None, *, normalized_shape: Shape | None, eps: float
) -> Spec:
    shape = x.shape[-1:] if normalized_shape is None else normalized_shape
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"normalized_shape {shape} must be one or more last axes of {x.shape}.")
    given = [each for each in (weight, bias) if each is not None]
    if any(each.shape != shape for each in given):
        raise ShapeError(f"weight and bias must have the normalized shape, {shape}.")
    dtype = rules.result_type(Spec((), rules.floating(x)), *given)
    return Spec(x.shape, rules.floating(Spec((), dtype)))


@op(_layer_norm_arguments, _infer_layer_norm, required=1, casting="same_kind")
def layer_norm(
    x: Spec,
    weight: Spec | None,
    bias: Spec | None,
    *,
    out: Spec,
    normalized_shape: Shape | None,
    eps: float,
) -> Plan:
    """Give the last axes a mean of 0 and a variance of 1, then scale and shift them."""
    shape = normalized_shape or x.shape[-1:]
    axes, width = tuple(range(-len(shape), 0)), math.prod(shape)

    def run(x: Any, weight: Any, bias: Any, *, out: Any) -> None:
        if out.size:
            x = np.asarray(x, rules.working(out.dtype))
            x = x - x.sum(axes, keepdims=True) / width
            x /= np.sqrt(np.square(x).sum(axes, keepdims=True) / width + eps)
            if weight is not None:
                x *= weight
            if bias is not None:
                x += bias
            out[...] = x

    return Plan(run)
