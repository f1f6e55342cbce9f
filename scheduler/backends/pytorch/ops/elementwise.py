"""Ops whose output may be, or overlap, an operand."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from millstream.kernels import ops
from millstream.kernels.ops import creation, rules
from millstream.memory.spec import DType, Spec
from millstream.scheduler.backends.pytorch.arrays import TORCH_DTYPES, convert, may_overlap
from millstream.scheduler.backends.pytorch.binary import Binary, overlaps
from millstream.scheduler.backends.pytorch.ops.builders import (
    Run,
    all_in,
    bits,
    carrier,
    computed,
    implements,
    is_scalar,
    load,
    number,
    signed,
    widened,
)

_BOOL = np.dtype(bool)
# The dtypes to which PyTorch converts a Python number of this kind just as NumPy does.
_ROUND_ALIKE = dict.fromkeys("fd", "f") | dict.fromkeys("bhilq", "i")


def pointwise(function: Callable[..., Any], *dtypes: DType | None) -> Run:
    """A run of a function that returns a new tensor, or several."""

    def run(*operands: Any, out: Any) -> None:
        outs = out if isinstance(out, tuple) else (out,)
        results = function(
            *(load(*pair, outs[0].device) for pair in zip(operands, dtypes, strict=True))
        )
        for target, result in zip(outs, results if len(outs) > 1 else (results,), strict=True):
            target.copy_(result)

    return run


def in_place(
    function: Callable[..., object],
    specs: Sequence[Spec],
    dtypes: Sequence[DType],
    out: Spec,
    *,
    takes_number: bool = False,
) -> Run:
    """A run of one of PyTorch's own functions, with `out=` and so without a temporary.

    `takes_number` says that its second operand may be a Python number, which saves a launch.
    """
    fills_out = np.broadcast_shapes(*(spec.shape for spec in specs)) == out.shape
    if not fills_out or carrier(out.dtype) != out.dtype:
        return pointwise(function, *dtypes)
    steps = [_preparation(spec, dtype, out) for spec, dtype in zip(specs, dtypes, strict=True)]
    if len(steps) == 1:
        (only,) = steps
        return lambda x, *, out: function(only(x, out), out=out)
    first, second = steps
    if takes_number and specs[1].weak and _ROUND_ALIKE.get(dtypes[1].char) == specs[1].dtype.kind:
        return lambda x, y, *, out: function(first(x, out), y, out=out)
    if takes_number and is_scalar(specs[1]):
        return lambda x, y, *, out: function(first(x, out), number(y, dtypes[1]), out=out)
    if not all(map(_is_usable, specs, dtypes)):
        return lambda x, y, *, out: function(first(x, out), second(y, out), out=out)
    left, right, target = map(rules.as_layout, (*specs, out))
    update = getattr(torch.Tensor, f"{function.__name__}_", None)
    sizes = left.high, right.high, target.high
    return Binary(function, update, sizes, (left is target, right is target)).run


def _is_usable(spec: Spec, dtype: DType) -> bool:
    """Whether the operand is a tensor that PyTorch can compute with as it is."""
    return not is_scalar(spec) and spec.dtype == dtype == carrier(dtype)


def _preparation(spec: Spec, dtype: DType, out: Spec) -> Callable[[Any, Any], Any]:
    """What makes an operand a tensor of `dtype` that writing `out` can't change under the op."""
    if not _is_usable(spec, dtype):
        return lambda operand, out: load(operand, dtype, out.device)
    layout, target = rules.as_layout(spec), rules.as_layout(out)
    size, out_size, alike = layout.high, target.high, layout is target

    def apart(operand: Any, out: Any) -> Any:
        changes = overlaps(out.address - operand.address, size, out_size, alike)
        return operand.clone() if changes else operand

    return apart


def _trimmed(x: Any, out: Any) -> Any:
    """NumPy lets a source have more axes than its target, if they are of length 1."""
    return x.reshape(x.shape[x.ndim - out.ndim :]) if x.ndim > out.ndim else x


def _assignment(x: Spec, out: Spec) -> Run:
    dtype = out.dtype
    if is_scalar(x) and carrier(dtype) == dtype:
        return lambda x, *others, out: out.fill_(number(x, dtype))
    if is_scalar(x):
        return lambda x, *others, out: out.copy_(load(x, dtype, out.device))

    def run(x: Any, *others: Any, out: Any) -> None:
        out.copy_(_trimmed(convert(x.clone() if may_overlap(x, out) else x, out.dtype), out))

    return run


def _assign(x: Spec, *others: Spec, out: Spec, **attributes: object) -> Run | None:
    return _assignment(x, out)


implements(ops.copy, ops.ascontiguousarray, ops.astype, ops.full, creation.fill_like)(_assign)


@implements(ops.copyto)
def _copyto(source: Spec, *masked: Spec, out: Spec, **attributes: object) -> Run | None:
    dtype = out.dtype

    def under_mask(source: Any, mask: Any, kept: Any, *, out: Any) -> None:
        values = _trimmed(bits(source, dtype, out.device), out)
        out.copy_(torch.where(load(mask, _BOOL, out.device), values, signed(kept)))

    return under_mask if masked else _assignment(source, out)


@implements(ops.where)
def _where(condition: Spec, x: Spec, y: Spec, *, out: Spec) -> Run | None:
    return pointwise(torch.where, _BOOL, out.dtype, out.dtype)


@implements(ops.clip)
def _clip(x: Spec, low: Spec | None, high: Spec | None, *, out: Spec) -> Run | None:
    if not all_in("biuf", [out.dtype]):
        return None

    def clip(x: Any, low: Any, high: Any) -> Any:
        x = x.clone() if low is None else torch.maximum(x, low)
        return x if high is None else torch.minimum(x, high)

    run = pointwise(clip, *[out.dtype] * 3)
    if out.dtype.kind not in "iu":
        return run
    limits = np.iinfo(out.dtype)

    def within(bound: object) -> Any:
        return min(max(bound, limits.min), limits.max) if type(bound) is int else bound

    return lambda x, low, high, *, out: run(x, within(low), within(high), out=out)


@implements(ops.round)
def _round(x: Spec, *, out: Spec, decimals: int) -> Run | None:
    if x.dtype.kind in "iu" and decimals >= 0:
        return _assignment(x, out)
    working = widened(x.dtype)
    if working.kind != "f" or abs(decimals) > np.finfo(working).precision:
        return None
    if not decimals:
        return computed(torch.round, None)

    def rounded(x: Any) -> Any:
        scale = x.new_full((), 10.0 ** abs(decimals))
        return (x * scale).round() / scale if decimals > 0 else (x / scale).round() * scale

    return computed(rounded, working)


@implements(ops.relu)
def _relu(x: Spec, *, out: Spec) -> Run | None:
    if x.dtype.kind in "bu":
        return _assignment(x, out)
    return in_place(lambda x, **out: torch.clamp_min(x, 0, **out), [x], [out.dtype], out)


@implements(ops.erf)
def _erf(x: Spec, *, out: Spec) -> Run | None:
    return in_place(torch.erf, [x], [out.dtype], out)


@implements(ops.sigmoid)
def _sigmoid(x: Spec, *, out: Spec) -> Run | None:
    return in_place(torch.sigmoid, [x], [out.dtype], out)


@implements(ops.silu)
def _silu(x: Spec, *, out: Spec) -> Run | None:
    return pointwise(functional.silu, out.dtype)


@implements(ops.gelu)
def _gelu(x: Spec, *, out: Spec, approximate: str) -> Run | None:
    return pointwise(lambda x: functional.gelu(x, approximate=approximate), out.dtype)


@implements(ops.arange)
def _arange(*specs: Spec, out: Spec, dtype: DType | None) -> Run | None:
    if not all_in("iuf", [out.dtype]):
        return None
    dtype, length = widened(out.dtype), out.size
    working = rules.working(dtype) if dtype.kind == "f" else np.dtype("int64")

    def run(*values: Any, out: Any) -> None:
        start, _, step = (value.item() if hasattr(value, "item") else value for value in values)
        # NumPy rounds the first two elements, and takes the step from those.
        ends = np.array([start, start + step][:length], dtype).astype(working)
        steps = torch.arange(length, dtype=TORCH_DTYPES[working], device=out.device)
        if length:
            out.copy_(steps * (ends[-1] - ends[0]).item() + ends[0].item())

    return run
