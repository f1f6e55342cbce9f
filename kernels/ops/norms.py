"""Ops that rescale along axes, with PyTorch's arguments and results."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.kernels.loops.blocks import in_blocks, with_scratch
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, op
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.spec import DType, Shape, Spec, as_shape

__all__ = ["layer_norm", "log_softmax", "softmax"]


_ROWWISE: dict[str, Any] = {"contiguous": True, "casting": "same_kind"}
_SHORT = 4096
"""The longest row to sum as a dot product. That is faster, but not pairwise, so it drifts."""


@functools.cache
def _ones(dtype: DType) -> Any:
    return np.ones(_SHORT, dtype)


def _is_short_rows(block: Any) -> bool:
    """NumPy's reductions have a cost per row, which short rows can't make up for."""
    _, length, stride = block.shape
    return bool(stride == 1 and length <= _SHORT)


def _sums(block: Any) -> Any:
    if _is_short_rows(block):
        return np.vecdot(block[..., 0], _ones(block.dtype)[: block.shape[1]])[:, None, None]
    return np.add.reduce(block, 1, keepdims=True)


def _maxima(block: Any) -> Any:
    if _is_short_rows(block):
        starts = np.arange(0, block.size, block.shape[1])
        return np.maximum.reduceat(block.reshape(-1), starts)[:, None, None]
    return np.maximum.reduce(block, 1, keepdims=True)


def _by_lines(step: Callable[..., object], out: Spec, axes: range, *, spares: int) -> Plan:
    """A plan that calls `step(x, out, *scratch, *other_operands)` on blocks of whole lines.

    Each block has three axes: the middle one stands for `axes`, and the last for those after them.
    """
    if not out.size:
        return Plan(lambda *operands, out: None)
    dtype = rules.working(out.dtype)

    def run(x: Any, *others: Any, out: Any) -> None:
        on_block = with_scratch(lambda *arrays: step(*arrays, *others), dtype, spares)
        line = math.prod(out.shape[axes.start : axes.stop]), math.prod(out.shape[axes.stop :])
        lines = np.asarray(x).reshape(-1, *line)
        in_blocks(on_block, [lines], out.reshape(-1, *line), math.prod(line))

    return Plan(run)


def _along(x: Spec, axis: int) -> range:
    start = rules.positive_axis(axis, max(x.ndim, 1))
    return range(start, start + 1)


def _softmax_arguments(
    x: object, dim: object = None, dtype: object = None, *, axis: object = None
) -> Call:
    if dim is not None and axis is not None:
        raise UsageError("dim= and axis= mean the same. Pass only one.")
    chosen = dim if axis is None else axis
    return (x,), {
        "axis": -1 if chosen is None else rules.integer(chosen),
        "dtype": rules.optional_dtype(dtype),
    }


def _infer_softmax(x: Spec, *, axis: int, dtype: DType | None) -> Spec:
    _along(x, axis)
    natural = rules.floating(x)
    if dtype is not None and dtype.kind != "f":
        raise DTypeError(f"dtype= must be a floating dtype, not {dtype}.")
    return Spec(x.shape, natural if dtype is None else dtype)


@op(_softmax_arguments, _infer_softmax, shape=_infer_softmax, **_ROWWISE)
def softmax(x: Spec, *, out: Spec, axis: int, dtype: DType | None) -> Plan:
    """`exp(x)`, scaled to sum to 1 along an axis: by default the last."""

    def step(x: Any, out: Any) -> None:
        np.exp(np.subtract(x, _maxima(x), out), out)
        out /= _sums(out)

    return _by_lines(step, out, _along(x, axis), spares=0)


@op(_softmax_arguments, _infer_softmax, shape=_infer_softmax, **_ROWWISE)
def log_softmax(x: Spec, *, out: Spec, axis: int, dtype: DType | None) -> Plan:
    """The logarithm of `softmax`, accurate where that would round to zero."""

    def step(x: Any, out: Any, spare: Any) -> None:
        np.exp(np.subtract(x, _maxima(x), out), spare)
        out -= np.log(_sums(spare))

    return _by_lines(step, out, _along(x, axis), spares=1)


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


@op(_layer_norm_arguments, _infer_layer_norm, shape=_infer_layer_norm, required=1, **_ROWWISE)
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
    axes = range(x.ndim - len(normalized_shape or x.shape[-1:]), x.ndim)

    def step(x: Any, out: Any, weight: Any, bias: Any) -> None:
        width = x.shape[1]
        # The variance comes from the centred values: a difference of squares would cancel.
        rows = np.subtract(x, _sums(x) / width, out)[..., 0]
        squares = np.vecdot(rows, rows) if width <= _SHORT else np.square(rows).sum(1)
        rows /= np.sqrt(squares / width + eps)[:, None]
        if weight is not None:
            rows *= weight.reshape(-1)
        if bias is not None:
            rows += bias.reshape(-1)

    return _by_lines(step, out, axes, spares=0)
