"""Ops that add into their output by index."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.kernels.loops.blocks import BLOCK_BYTES
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, Op, op
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.spec import DType, Spec, as_shape

__all__ = ["bincount", "scatter_add"]


_WIDE = 512
"""From this width on, adding a row is worth a call of its own."""

_PAIRS: dict[str, DType] = {"f": np.dtype("complex64"), "d": np.dtype("complex128")}


class _SizedByOutput(Op[Buffer]):
    """Takes its number of rows from `out=` or `add_to=`, if the call leaves that out."""

    def normalize(
        self, args: Sequence[object], out: object, keywords: dict[str, Any]
    ) -> tuple[Any, Any, dict[str, Any]]:
        operands, out, attributes = super().normalize(args, out, keywords)
        name = "size" if "size" in attributes else "minlength"
        if attributes[name] is None:
            target = rules.known(attributes.get("add_to", out))
            if target is None and name == "size":
                raise DTypeError(f"{self.name}() needs size=, the number of rows in its result.")
            attributes[name] = target.shape[0] if target is not None and target.shape else 0
        return operands, out, attributes


_ACCUMULATES: dict[str, Any] = {"accumulates": True, "casting": "same_kind", "can_fail": True}


def _length(value: object, name: str) -> int | None:
    return None if value is None else as_shape(rules.integer(value, name))[0]


def _scatter_arguments(values: object, ids: object, size: int | None = None) -> Call:
    return (values, rules.as_indices(ids)), {"size": _length(size, "size")}


def _infer_scatter(values: Spec, ids: Spec, *, size: int) -> Spec:
    rules.check_indices(ids)
    if values.dtype.kind not in "biufc":
        raise DTypeError(f"It sums numbers, not {values.dtype}.")
    if values.ndim and values.shape[: ids.ndim] != ids.shape:
        raise ShapeError("It needs one row of values for each index, or one number for them all.")
    return Spec((size, *values.shape[ids.ndim :]), values.dtype)


@op(_scatter_arguments, _infer_scatter, _SizedByOutput, contiguous=True, **_ACCUMULATES)
def scatter_add(values: Spec, ids: Spec, *, out: Spec, size: int) -> Plan:
    """Sum the rows of `values` into `size` rows, by index: bit for bit as `numpy.add.at` does."""
    width = math.prod(out.shape[1:])
    if not width:
        return Plan(lambda values, ids, *, out: rules.check_bounds(np.asarray(ids), size))
    if width == 1:
        return Plan(_add_numbers, check=rules.range_check((values, out.dtype)))
    if width >= _WIDE:
        return Plan(_add_rows)
    # A complex sum is two real ones, for the price of one index.
    pairs = width % 2 == 0 and out.dtype.isnative and out.dtype.char in _PAIRS
    unit = _PAIRS[out.dtype.char] if pairs else out.dtype
    return _plan_flat(ids.size, width // 2 if pairs else width, unit)


def _add_numbers(values: Any, ids: Any, *, out: Any) -> None:
    np.add.at(out.reshape(-1), np.ravel(ids), np.asarray(values, out.dtype).reshape(-1))


def _add_rows(values: Any, ids: Any, *, out: Any) -> None:
    ids = np.ravel(ids)
    rules.check_bounds(ids, len(out))
    for index, row in zip(ids.tolist(), values.reshape(-1, *out.shape[1:]), strict=True):
        target = out[index]
        target += row


def _plan_flat(count: int, width: int, unit: DType) -> Plan:
    """`add.at` is fast only on flat arrays, so each element gets an index of its own."""
    height = max(1, min(count, BLOCK_BYTES // (width * rules.INDEX.itemsize)))
    columns = np.arange(width)

    def run(values: Any, ids: Any, *, out: Any) -> None:
        ids = np.ravel(ids)
        rules.check_bounds(ids, len(out))
        room = np.empty((height, width), rules.INDEX)
        values, out = values.reshape(-1).view(unit), out.reshape(-1).view(unit)
        for start in range(0, count, height):
            rows = ids[start : start + height, None].astype(rules.INDEX) * width
            places = np.add(rows, columns, room[: len(rows)])
            np.add.at(out, places.reshape(-1), values[start * width : (start + height) * width])

    return Plan(run)


def _bincount_arguments(x: object, weights: object = None, minlength: int | None = None) -> Call:
    ids = rules.as_indices(x)
    # `infer` waits for the values, so what the specs alone can show is checked here.
    _check_counted(rules.known(ids), rules.known(weights))
    return (ids, weights), {"minlength": _length(minlength, "minlength")}


def _check_counted(ids: Any, weights: Any) -> None:
    if ids is not None and len(ids.shape) != 1:
        raise ShapeError(f"bincount takes one axis, not shape {ids.shape}. Use flatten().")
    if ids is not None and ids.dtype.kind not in "biu":
        raise DTypeError(f"bincount takes integers, not {ids.dtype}. Convert them with astype().")
    if weights is not None and not np.can_cast(weights.dtype, "float64"):
        raise DTypeError(f"bincount's weights must fit float64, unlike {weights.dtype}.")
    if ids is not None and weights is not None and ids.shape != weights.shape:
        raise ShapeError(f"bincount has {ids.shape} values, but {weights.shape} weights.")


def _infer_bincount(ids: object, weights: Spec | None, *, minlength: int) -> Spec:
    ids = np.asarray(ids)
    _check_counted(ids, weights)
    if ids.size and ids.min() < 0:
        raise ShapeError(f"It can't count a negative value, such as {ids.min()}.")
    length = max(minlength, int(ids.max()) + 1 if ids.size else 0)
    return Spec((length,), rules.INDEX if weights is None else "float64")


@op(
    _bincount_arguments,
    _infer_bincount,
    _SizedByOutput,
    required=1,
    values=(0,),
    **_ACCUMULATES,
)
def bincount(ids: Spec, weights: Spec | None, *, out: Spec, minlength: int) -> Plan:
    """Count each value, or sum its weights. The length depends on the values, so it is dynamic."""

    def run(ids: Any, weights: Any, *, out: Any) -> None:
        out += np.bincount(ids.astype(rules.INDEX, copy=False), weights, len(out))

    return Plan(run)
