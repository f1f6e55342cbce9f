"""Ops that make arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.kernels.definition import Resolved
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, Op, Route, Routed, op
from millstream.kernels.ops.copies import assign
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout, dense, layout_of, memory_order
from millstream.memory.spec import DType, Shape, Spec, as_dtype, as_shape
from millstream.memory.views import is_in_order

__all__ = ["arange", "full", "full_like", "ones", "ones_like", "zeros", "zeros_like"]

_NUMBERS = (bool, int, float)


def _full_arguments(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Call:
    """`order` may also list the axes, from the outermost in memory."""
    lengths = as_shape(shape)
    attributes = {"shape": lengths, "dtype": rules.optional_dtype(dtype)}
    axes = tuple(range(len(lengths)))
    if type(order) is not tuple or sorted(order) != list(axes):
        order = axes[:: -1 if rules.one_of(order, "order", ("C", "F")) == "F" else 1]
    return (fill_value,), attributes if order == axes else {**attributes, "order": order}


def _infer_full(value: Spec, *, shape: Shape, dtype: DType | None, **order: object) -> Spec:
    rules.check_broadcasts(value.shape, shape)
    return Spec(shape, value.dtype if dtype is None else dtype)


def _in_order(value: object, *, shape: Shape, dtype: object, order: Shape = ()) -> Any:
    return np.empty((2,) * len(order), bool).transpose(np.argsort(order).tolist())


_FILLS: dict[str, Any] = {"casting": "same_kind", "scalars": False}


def _check_output(shape: Shape, given: Shape) -> None:
    if shape != given:
        raise ShapeError(f"'full' gives shape {shape}, but its output buffer has {given}.")


class _Full(Op[Buffer]):
    """A plan for one shape serves no other. So a number is spread over an output made for it."""

    def resolve(self, args: Sequence[object], out: object, keywords: dict[str, Any]) -> Resolved:
        (value,), out, given = self.normalize(args, out, keywords)
        shape, dtype = given["shape"], given["dtype"]
        if not shape and (target := rules.known(out)) is not None:
            _check_output(shape, target.shape)
        if out is None and type(value) in _NUMBERS and dtype is not None and "add_to" not in given:
            out = dense(shape, dtype, given.get("order") or tuple(range(len(shape))))
            given = {"shape": (), "dtype": dtype}
        return self, (value,), out, given


@op(_full_arguments, _infer_full, _Full, model=_in_order, elementwise=True, **_FILLS)
def full(value: Spec, *, out: Spec, shape: Shape, **attributes: object) -> Plan:
    """An array filled with a value, which may be a buffer."""
    _check_output(shape or out.shape, out.shape)
    return Plan(assign, check=rules.range_check((value, out.dtype)))


def _like_arguments(value: Any, like: Any, shape: Any, dtype: Any, order: Any) -> Call:
    lengths = None if shape is None else as_shape(shape)
    attributes = {"shape": lengths, "dtype": rules.optional_dtype(dtype)}
    return (value, like), attributes | rules.order_attribute(order)


def _infer_like(
    value: Spec, like: Spec, *, shape: Shape | None, dtype: DType | None, **order: object
) -> Spec:
    shape = like.shape if shape is None else shape
    return _infer_full(value, shape=shape, dtype=like.dtype if dtype is None else dtype)


def _alike(value: Any, like: Any, *, shape: Shape | None, dtype: object, order: Any = "K") -> Any:
    return np.empty_like(like, order=order, shape=shape and (2,) * len(shape))


@op(_like_arguments, _infer_like, name="full_like", model=_alike, **_FILLS)
def fill_like(value: Spec, like: Spec, *, out: Spec, **attributes: object) -> Plan:
    check = rules.range_check((value, out.dtype))
    return Plan(lambda value, like, *, out: assign(value, out=out), check=check)


def _like(x: Any, value: Any, dtype: Any, order: Any, shape: Any) -> Route:
    known = rules.known(x)
    if known is None:
        return fill_like, (value, x, shape, dtype, order), {}
    # `x` is no operand here, so the launch neither waits for its values nor fails with them.
    shape = known.shape if shape is None else as_shape(shape)
    layout = known if type(known) is Layout else layout_of(known.shape, known.dtype, known.strides)
    if rules.order_attribute(order) == {}:
        same_axes = len(shape) == len(layout.shape)
        is_turned = same_axes and not layout.row_major
        order = memory_order(layout.shape, layout.strides) if is_turned else "C"
    elif order == "A":
        order = "F" if is_in_order(layout, "F") and not layout.contiguous else "C"
    return full, (shape, value, known.dtype if dtype is None else dtype, order), {}


def _zero(dtype: DType) -> Any:
    """As a string, 0 would be "0"."""
    return 0 if dtype.kind in "biufc" else np.zeros((), dtype)


@Routed
def zeros(shape: Any, dtype: Any = None) -> Route:
    """An array of zeros, by default in float64."""
    dtype = as_dtype(dtype)
    return full, (shape, _zero(dtype), dtype), {}


@Routed
def ones(shape: Any, dtype: Any = None) -> Route:
    """An array of ones, by default in float64."""
    return full, (shape, 1, as_dtype(dtype)), {}


@Routed
def full_like(
    x: object, fill_value: object, dtype: object = None, order: str = "K", *, shape: object = None
) -> Route:
    """`full`, with the shape and dtype of `x`."""
    return _like(x, fill_value, dtype, order, shape)


@Routed
def zeros_like(x: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Route:
    """`zeros`, with the shape and dtype of `x`."""
    model = rules.known(x)
    zero = _zero(as_dtype(model.dtype if dtype is None and model is not None else dtype))
    return _like(x, zero, dtype, order, shape)


@Routed
def ones_like(x: object, dtype: object = None, order: str = "K", *, shape: object = None) -> Route:
    """`ones`, with the shape and dtype of `x`."""
    return _like(x, 1, dtype, order, shape)


def _arange_arguments(
    start: object = None, stop: object = None, step: object = None, dtype: object = None
) -> Call:
    if stop is None:
        start, stop = None, start
    operands = (0 if start is None else start, stop, 1 if step is None else step)
    for known in map(rules.known, operands):
        if known is not None:  # `infer` would wait for its value.
            _check_number(known)
    return operands, {"dtype": rules.optional_dtype(dtype)}


def _check_number(operand: Any) -> None:
    if operand.size != 1:
        raise ShapeError(f"arange's start, stop and step are single numbers, not {operand.shape}.")
    if operand.dtype.kind not in "biuf":
        raise DTypeError(f"arange's start, stop and step are real numbers, not {operand.dtype}.")


def _infer_arange(*values: object, dtype: DType | None) -> Spec:
    arrays = [np.asarray(value) for value in values]
    for array in arrays:
        _check_number(array)
    start, stop, step = (array.item() for array in arrays)
    if not step or not math.isfinite(steps := (stop - start) / step):
        raise ShapeError("The bounds must be finite, and the step not zero.")
    length = max(0, math.ceil(steps))
    if dtype is None:
        dtype = np.result_type(rules.INDEX, *arrays)
    elif dtype.kind not in "iufc":
        raise DTypeError(f"dtype= must be a dtype of numbers, not {dtype}.")
    return Spec((length,), dtype)


@op(_arange_arguments, _infer_arange, values=(0, 1, 2), casting="same_kind")
def arange(*specs: Spec, out: Spec, dtype: DType | None) -> Plan:
    """Evenly spaced values. If a bound or the step is a buffer, the shape is dynamic."""

    def run(*values: Any, out: Any) -> None:
        start, stop, step = (np.asarray(value).item() for value in values)
        out[...] = np.arange(start, stop, step, dtype=out.dtype)

    return Plan(run, check=rules.range_check((specs[0], out.dtype)) if out.size else None)
