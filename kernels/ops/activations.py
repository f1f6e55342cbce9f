"""Activation functions, with PyTorch's arguments and results."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.kernels.loops.blocks import in_blocks, with_scratch
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, op
from millstream.kernels.ops.special import artanh_erf, erf_double
from millstream.kernels.plans.cache import Plan
from millstream.memory.spec import DType, Spec

__all__ = ["erf", "gelu", "relu", "sigmoid", "silu"]

_artanh_erf = artanh_erf(1, 1)
_log_odds_against = artanh_erf(-2, math.sqrt(0.5))  # That a normal variable is below x.

_ELEMENTWISE: dict[str, Any] = {"elementwise": True, "casting": "same_kind"}


def _plan(
    step: Callable[..., object], out: Spec, *, spares: int, dtype: DType | None = None
) -> Plan:
    """`step(x, out, *scratch)` must not read `x` after it has written `out`."""
    run = with_scratch(step, rules.working(out.dtype) if dtype is None else dtype, spares)
    return Plan(lambda x, *, out: in_blocks(run, [x], out))


def _one_operand(x: object, out: object = None) -> Call:
    return (x,), {"out": out}


def _infer_real(x: Spec, **attributes: object) -> Spec:
    return Spec(x.shape, rules.floating(x))


def _infer_relu(x: Spec) -> Spec:
    rules.floating(x)
    return x


@op(_one_operand, _infer_relu, arity=1, **_ELEMENTWISE)
def relu(x: Spec, *, out: Spec) -> Plan:
    """`maximum(x, 0)`, in the dtype of `x`."""
    zero = np.zeros((), x.dtype)
    return Plan(lambda x, *, out: np.maximum(x, zero, out=out))


@op(_one_operand, _infer_real, arity=1, **_ELEMENTWISE)
def erf(x: Spec, *, out: Spec) -> Plan:
    """The error function."""
    if out.dtype.itemsize <= 4:
        return _plan(_erf_single, out, spares=2)
    return _plan(erf_double, out, spares=4, dtype=np.dtype(np.float64))


def _erf_single(x: Any, out: Any, inner: Any, spare: Any) -> None:
    _artanh_erf(x, inner, spare)
    np.tanh(inner, out)


def _gelu_arguments(x: object, approximate: str = "none") -> Call:
    return (x,), {"approximate": rules.one_of(approximate, "approximate", ("none", "tanh"))}


@op(_gelu_arguments, _infer_real, **_ELEMENTWISE)
def gelu(x: Spec, *, out: Spec, approximate: str) -> Plan:
    """`x` times the normal distribution function of `x`, or with "tanh" its usual estimate."""
    if approximate == "tanh":
        return _plan(_gelu_tanh, out, spares=1)
    if out.dtype.itemsize <= 4:
        return _plan(_gelu_single, out, spares=2)
    return _plan(_gelu_double, out, spares=5, dtype=np.dtype(np.float64))


def _gelu_single(x: object, out: object, exponent: object, spare: object) -> None:
    _log_odds_against(x, exponent, spare)
    _over_one_plus_exp(x, exponent, out)


def _gelu_double(x: Any, out: Any, share: Any, *scratch: Any) -> None:
    np.multiply(x, math.sqrt(0.5), share)
    erf_double(share, share, *scratch)
    share += 1
    share *= 0.5
    np.multiply(x, share, out)


def _gelu_tanh(x: Any, out: Any, inner: Any) -> None:
    scale = -2 * math.sqrt(2 / math.pi)
    np.square(x, inner)
    inner *= scale * 0.044715
    inner += scale
    inner *= x
    _over_one_plus_exp(x, inner, out)


def _over_one_plus_exp(numerator: Any, exponent: Any, out: Any) -> None:
    """Overflow makes the quotient zero, as it should be. It overwrites `exponent`."""
    np.exp(exponent, exponent)
    exponent += 1
    np.divide(numerator, exponent, out)


@op(_one_operand, _infer_real, arity=1, **_ELEMENTWISE)
def sigmoid(x: Spec, *, out: Spec) -> Plan:
    """`1 / (1 + exp(-x))`."""

    def step(x: Any, out: Any, spare: Any) -> None:
        _over_one_plus_exp(1, np.negative(x, spare), out)

    return _plan(step, out, spares=1)


@op(_one_operand, _infer_real, arity=1, **_ELEMENTWISE)
def silu(x: Spec, *, out: Spec) -> Plan:
    """`x * sigmoid(x)`."""

    def step(x: Any, out: Any, spare: Any) -> None:
        _over_one_plus_exp(x, np.negative(x, spare), out)

    return _plan(step, out, spares=1)
