"""Ops that reduce or accumulate along axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from millstream.kernels import ops
from millstream.kernels.ops import rules
from millstream.memory.spec import DType, Shape, Spec, kind_of
from millstream.memory.views import normalize_axes
from millstream.scheduler.backends.pytorch.ops.builders import (
    Run,
    all_in,
    computed,
    implements,
    widened,
)

_BOOL = np.dtype(bool)


def _as_rows(x: Any, axes: Shape) -> Any:
    """For functions of one axis: `x` with those that are reduced as its last."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    width = math.prod(x.shape[axis] for axis in axes)
    return x.permute(*kept, *axes).reshape(*(x.shape[axis] for axis in kept), width)


def _variance(x: Any, axes: Shape, *, ddof: float) -> Any:
    freedom = max(math.prod(x.shape[axis] for axis in axes) - ddof, 0)
    return (x - x.mean(axes, keepdim=True)).square().sum(axes) / x.new_full((), freedom)


def _position(function: Callable[..., object]) -> Callable[..., Any]:
    return lambda x, axes: function(_as_rows(x.byte() if x.dtype == torch.bool else x, axes), -1)


def _of_result(x: Spec, out: Spec) -> DType:
    return rules.working(out.dtype) if kind_of(out.dtype) == "f" else out.dtype


def _of_operand(x: Spec, out: Spec) -> DType:
    return x.dtype


def _of_truth(x: Spec, out: Spec) -> DType:
    return _BOOL


# Each op's function of a tensor and axes, the dtype that it works in, and the kinds that may be.
_REDUCTIONS: dict[str, tuple[Callable[..., Any], Callable[[Spec, Spec], DType], str]] = {
    "sum": (torch.sum, _of_result, "biuUfc"),
    "prod": (lambda x, axes: _as_rows(x, axes).prod(-1), _of_result, "biuUfc"),
    "mean": (torch.mean, _of_result, "fc"),
    "var": (_variance, _of_result, "f"),
    "std": (lambda x, axes, ddof: _variance(x, axes, ddof=ddof).sqrt(), _of_result, "f"),
    "max": (torch.amax, _of_operand, "biuf"),
    "min": (torch.amin, _of_operand, "biuf"),
    "argmax": (_position(torch.argmax), _of_operand, "biuf"),
    "argmin": (_position(torch.argmin), _of_operand, "biuf"),
    "all": (torch.all, _of_truth, "b"),
    "any": (torch.any, _of_truth, "b"),
    "count_nonzero": (torch.sum, _of_truth, "b"),
}


def _reduce(
    name: str,
    x: Spec,
    *,
    out: Spec,
    axis: Shape | int | None,
    keepdims: bool,
    dtype: DType | None = None,
    **options: object,
) -> Run | None:
    function, choose, kinds = _REDUCTIONS[name]
    working = choose(x, out)
    if not all_in(kinds, [working]) or (x.dtype.kind == "c" and working.kind not in "bc"):
        return None
    if axis is None or not x.ndim:
        axes = tuple(range(x.ndim))
    else:
        axes = normalize_axes((axis,) if isinstance(axis, int) else axis, x.ndim)
    if axes:
        return computed(lambda x: function(x, axes, **options), working)
    # To PyTorch, no axes means all of them.
    return computed(lambda x: function(x[None], (0,), **options), working)


def _accumulate(
    function: Callable[..., object], x: Spec, *, out: Spec, axis: int | None, dtype: DType | None
) -> Run | None:
    if axis is None or not x.ndim:
        return computed(lambda x: function(x.reshape(-1), 0), widened(out.dtype))
    return computed(lambda x: function(x, axis), widened(out.dtype))


for _name in _REDUCTIONS:
    implements(getattr(ops, _name))(functools.partial(_reduce, _name))
for _name in ("cumsum", "cumprod"):
    implements(getattr(ops, _name))(functools.partial(_accumulate, getattr(torch, _name)))
