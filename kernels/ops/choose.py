"""Elementwise ops that are not ufuncs in NumPy."""

from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, UsageError
from millstream.kernels.loops.blocks import in_blocks
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, Viewing, op
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.spec import Spec

__all__ = ["around", "clip", "round", "where"]


def _where_arguments(condition: object, x: object = None, y: object = None) -> Call:
    if x is None or y is None:
        raise DTypeError("where() takes a condition and two choices. For indices, use nonzero().")
    return (condition, x, y), {}


def _infer_where(condition: Spec, x: Spec, y: Spec) -> Spec:
    return Spec(rules.broadcast(condition.shape, x.shape, y.shape), rules.result_type(x, y))


@op(_where_arguments, _infer_where, arity=3, elementwise=True, scalars=False, casting="same_kind")
def where(condition: Spec, x: Spec, y: Spec, *, out: Spec) -> Plan:
    """`x` where the condition holds, and `y` elsewhere."""
    dtype = out.dtype

    def choose(condition: Any, x: Any, y: Any, *, out: Any) -> None:
        out[...] = np.where(condition, np.asarray(x, dtype), np.asarray(y, dtype))

    check = rules.range_check((None, None), (x, dtype), (y, dtype))
    return Plan(lambda *operands, out: in_blocks(choose, operands, out), check=check)


def _clip_arguments(
    x: object,
    a_min: object = None,
    a_max: object = None,
    out: object = None,
    *,
    min: object = None,
    max: object = None,
) -> Call:
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise UsageError("clip() was given a bound twice. Pass a_min and a_max, or min and max.")
    return (x, min if a_min is None else a_min, max if a_max is None else a_max), {"out": out}


def _infer_clip(x: Spec, low: Spec | None, high: Spec | None) -> Spec:
    shape = rules.broadcast(*(each.shape for each in (x, low, high) if each is not None))
    return Spec(shape, rules.dtype_from(np.clip, x, low, high))


@op(_clip_arguments, _infer_clip, required=1, arity=3, elementwise=True, casting="same_kind")
def clip(x: Spec, low: Spec | None, high: Spec | None, *, out: Spec) -> Plan:
    """`x`, raised to the lower bound and then lowered to the upper. Either may be None."""
    if out.dtype.kind not in "iu":
        return Plan(np.clip)
    dtype, limits = out.dtype, np.iinfo(out.dtype)
    fits = rules.range_check((None, None), (low, dtype), (high, dtype))
    if fits is None:
        return Plan(np.clip)
    least, most = limits.min, limits.max

    def tightened(low: object, high: object) -> tuple[Any, Any]:
        """A bound that lies beyond the dtype's range on its own side clips nothing."""
        return (
            least if type(low) is int and low < least else low,
            most if type(high) is int and high > most else high,
        )

    return Plan(
        lambda x, low, high, *, out: np.clip(x, *tightened(low, high), out=out),
        check=lambda x, low, high: fits(x, *tightened(low, high)),
    )


def _round_arguments(x: object, decimals: int = 0, out: object = None) -> Call:
    return (x,), {"decimals": rules.integer(decimals, "decimals"), "out": out}


def _infer_round(x: Spec, *, decimals: int) -> Spec:
    return Spec(x.shape, rules.dtype_from(np.round, x, decimals=decimals and 1))


@op(
    _round_arguments,
    _infer_round,
    Viewing,
    shape=lambda x, decimals: x,
    casting="same_kind",
    model=np.round,
    casts_out=True,
)
def round(x: Spec, *, out: Spec, decimals: int) -> Plan:
    """Round to a number of decimals, halves to even."""
    if x.dtype.kind != "f":
        return Plan(lambda x, *, out: np.copyto(out, np.round(x, decimals)))
    return Plan(lambda x, *, out: np.asarray(x).round(decimals, out))


@round.views
def _rounded(x: Buffer, *, decimals: int) -> Buffer | None:
    """Before 2.4, NumPy gives back the very integers that it has no need to round."""
    dtype = x.outline().dtype
    if dtype is None or dtype.kind not in "iu" or decimals < 0:
        return None
    return x if np.round(sample := np.zeros(1, dtype)) is sample else None


around = round
