"""Ops that add into their output by index."""

from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.defining import Call, op
from millstream.kernels.plans import Plan
from millstream.memory.spec import Spec, as_shape

__all__ = ["bincount", "scatter_add"]


def _length(value: Any, name: str) -> int:
    return as_shape(rules.integer(value, name))[0]


def _scatter_arguments(values: Any, ids: Any, size: int) -> Call:
    return (values, rules.as_indices(ids)), {"size": _length(size, "size")}


def _infer_scatter(values: Spec, ids: Spec, *, size: int) -> Spec:
    rules.check_indices(ids)
    if values.dtype.kind not in "biufc":
        raise DTypeError(f"It sums numbers, not {values.dtype}.")
    if values.ndim and values.shape[: ids.ndim] != ids.shape:
        raise ShapeError("It needs one row of values for each index, or one number for them all.")
    return Spec((size, *values.shape[ids.ndim :]), values.dtype)


@op(_scatter_arguments, _infer_scatter, accumulates=True, casting="same_kind")
def scatter_add(values: Spec, ids: Spec, *, out: Spec, size: int) -> Plan:
    """Sum the rows of `values` into `size` rows, by index: the sums of `numpy.add.at`."""
    return Plan(lambda values, ids, *, out: np.add.at(out, ids, values))


def _bincount_arguments(x: Any, weights: Any = None, minlength: int = 0) -> Call:
    # `infer` waits for the values, so what the specs alone can show is checked here.
    _check_counted(rules.layout_now(x), rules.layout_now(weights))
    return (rules.as_indices(x), weights), {"minlength": _length(minlength, "minlength")}


def _check_counted(ids: Any, weights: Any) -> None:
    if ids is not None and len(ids.shape) != 1:
        raise ShapeError(f"bincount takes one axis, not shape {ids.shape}. Use flatten().")
    if ids is not None and ids.dtype.kind not in "biu":
        raise DTypeError(f"bincount takes integers, not {ids.dtype}. Convert them with astype().")
    if weights is not None and not np.can_cast(weights.dtype, "float64"):
        raise DTypeError(f"bincount's weights must fit float64, unlike {weights.dtype}.")
    if ids is not None and weights is not None and ids.shape != weights.shape:
        raise ShapeError(f"bincount has {ids.shape} values, but {weights.shape} weights.")


def _infer_bincount(ids: Any, weights: Spec | None, *, minlength: int) -> Spec:
    ids = np.asarray(ids)
    _check_counted(ids, weights)
    if ids.size and ids.min() < 0:
        raise ShapeError(f"It can't count a negative value, such as {ids.min()}.")
    length = max(minlength, int(ids.max()) + 1 if ids.size else 0)
    return Spec((length,), rules.INDEX if weights is None else "float64")


@op(
    _bincount_arguments,
    _infer_bincount,
    required=1,
    values=(0,),
    accumulates=True,
    casting="same_kind",
)
def bincount(ids: Spec, weights: Spec | None, *, out: Spec, minlength: int) -> Plan:
    """Count each value, or sum its weights. The length depends on the values, so it is dynamic."""

    def run(ids: Any, weights: Any, *, out: Any) -> None:
        out += np.bincount(ids.astype(rules.INDEX, copy=False), weights, len(out))

    return Plan(run)
