"""Ops that sort, or find elements. NumPy puts NaN last, and so must they."""

from typing import Any

import numpy as np
import torch

from millstream.kernels import ops
from millstream.memory.spec import Spec
from millstream.scheduler.backends.pytorch.ops.builders import (
    Run,
    all_in,
    computed,
    fill_leading,
    implements,
    load,
    nonzero,
    widened,
)

_BOOL = np.dtype(bool)


def _sorted(x: Any, axis: int | None) -> Any:
    if x.is_floating_point():  # A GPU sorts by bits, which would put a NaN with a sign first.
        x = x.masked_fill(x.isnan(), torch.nan)
    elif x.dtype == torch.bool:  # Not every accelerator sorts these.
        x = x.byte()
    if axis is None or not x.ndim:
        x, axis = x.reshape(-1), 0
    return torch.sort(x, dim=axis, stable=True)


@implements(ops.sort)
def _sort(x: Spec, *, out: Spec, axis: int | None, stable: bool) -> Run | None:
    return computed(lambda x: _sorted(x, axis).values, None) if all_in("biuf", [x.dtype]) else None


@implements(ops.argsort)
def _argsort(x: Spec, *, out: Spec, axis: int | None, stable: bool) -> Run | None:
    return computed(lambda x: _sorted(x, axis).indices, None) if all_in("biuf", [x.dtype]) else None


@implements(ops.searchsorted)
def _searchsorted(x: Spec, values: Spec, *, out: Spec, side: str) -> Run | None:
    dtype = np.promote_types(widened(x.dtype), widened(values.dtype))  # No number is weak here.
    if not all_in("iuf", [dtype]):
        return None

    def search(x: Any, values: Any) -> Any:
        missing, values = x.isnan(), values.contiguous()
        if not x.is_floating_point():
            return torch.searchsorted(x.contiguous(), values, side=side)
        found = torch.searchsorted(x.masked_fill(missing, torch.inf), values, side=side)
        numbers = len(x) - missing.sum()
        return torch.where(
            values.isnan(), numbers if side == "left" else len(x), found.minimum(numbers)
        )

    return computed(search, dtype, dtype)


@implements(ops.nonzero)
def _nonzero(x: Spec, *, out: tuple[Spec, ...], ndim: int) -> Run | None:
    def run(x: Any, *, out: Any) -> Any:
        return list(map(fill_leading, out, nonzero(x.bool()).unbind(1)))

    return run


@implements(ops.flatnonzero)
def _flatnonzero(x: Spec, *, out: Spec) -> Run | None:
    return lambda x, *, out: fill_leading(out, _places(load(x, _BOOL, out.device).reshape(-1)))


@implements(ops.argwhere)
def _argwhere(x: Spec, *, out: Spec) -> Run | None:
    return lambda x, *, out: fill_leading(out, nonzero(load(x, _BOOL, out.device)))


def _places(mask: object) -> Any:
    return nonzero(mask)[:, 0]


@implements(ops.unique)
def _unique(
    x: Spec,
    *,
    out: object,
    return_index: bool,
    return_inverse: bool,
    return_counts: bool,
    axis: int | None,
    equal_nan: bool,
) -> Run | None:
    if axis is not None or not all_in("biuf", [x.dtype]):
        return None

    def run(x: object, *, out: object) -> Any:
        outs = out if isinstance(out, tuple) else (out,)
        x = load(x, None, outs[0].device)
        values, order = _sorted(x, None)
        is_first = torch.ones_like(values, dtype=torch.bool)
        is_first[1:] = values[1:] != values[:-1]
        if equal_nan:
            is_first[1:] &= ~values[:-1].isnan()
        starts = _places(is_first)
        found = [values[starts]]
        if return_index:
            found.append(order[starts])
        if return_inverse:
            inverse = torch.empty_like(order).scatter_(0, order, is_first.cumsum(0) - 1)
            found.append(inverse.view(x.shape))
        if return_counts:
            found.append(starts.diff(append=starts.new_full((1,), len(values))))
        shapes = list(map(fill_leading, outs, found))
        return shapes if isinstance(out, tuple) else shapes[0]

    return run
