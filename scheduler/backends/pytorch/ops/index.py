"""Ops that pick, set or add by index. Each checks its indices first, and waits for the answer."""

from collections.abc import Sequence
from typing import Any

import torch

from millstream.kernels import ops
from millstream.kernels.ops import index as indexing
from millstream.kernels.ops import keys, rules
from millstream.kernels.ops.keys import Pattern
from millstream.memory.spec import Spec
from millstream.scheduler.backends.pytorch.arrays import may_overlap
from millstream.scheduler.backends.pytorch.ops.builders import (
    Run,
    bits,
    checked_indices,
    fill_leading,
    implements,
    load,
    nothing,
    settle,
    signed,
    widened,
)


@implements(ops.take)
def _take(x: Spec, indices: Spec, *, out: Spec, axis: int | None, mode: str) -> Run | None:
    dtype, flat = x.dtype, axis is None or not x.ndim
    along = 0 if flat else rules.positive_axis(axis or 0, x.ndim)
    # NumPy checks the indices even of an empty result, unless an earlier axis is the empty one.
    if not out.size and (mode != "raise" or 0 in x.shape[:along]):
        return nothing

    def run(x: Any, indices: Any, *, out: Any) -> None:
        x, ids = bits(x, dtype, out.device), load(indices, rules.INDEX, out.device).reshape(-1)
        x = x.reshape(-1) if flat else x
        length = x.shape[along]
        if mode == "raise":
            ids = checked_indices(ids, length, along)
        else:
            ids = ids % length if mode == "wrap" else ids.clamp(0, length - 1)
        out.copy_(x.index_select(along, ids).view(out.shape))

    return run


@implements(ops.take_along_axis)
def _take_along_axis(x: Spec, indices: Spec, *, out: Spec, axis: int | None) -> Run | None:
    dtype, along = x.dtype, rules.positive_axis(axis or 0, indices.ndim)

    def run(x: Any, indices: Any, *, out: Any) -> None:
        if out.numel():
            x = bits(x, dtype, out.device)
            x = x.reshape(-1) if axis is None else x
            ids = checked_indices(load(indices, rules.INDEX, out.device), x.shape[along], along)
            out.copy_(x.take_along_dim(ids, along))

    return run


def _is_plain(key: Pattern, arrays: Sequence[Spec]) -> bool:
    """Whether PyTorch reads the key as NumPy does, once its ints are arrays."""
    backwards = any(isinstance(item, slice) and (item.step or 1) < 0 for item in key)
    bare_mask = any(each.dtype.kind == "b" and not each.ndim for each in arrays)
    return bool(arrays) and not (backwards or bare_mask or ... in key[1:-1])


def _tensor_key(x: Any, key: Pattern, arrays: Sequence[Any]) -> tuple[Any, ...]:
    items = list(keys.join(key, arrays))
    masks = [getattr(item, "dtype", None) == torch.bool for item in items]
    widths = [
        item.ndim if mask else item is not None and item is not ...
        for item, mask in zip(items, masks, strict=True)
    ]
    axis = 0
    for place, item in enumerate(items):
        if item is ...:
            axis += x.ndim - sum(widths)
        elif masks[place]:
            settle(x.device)  # PyTorch is about to count it.
        elif item is not None and not isinstance(item, slice):
            ids = torch.atleast_1d(load(item, rules.INDEX, x.device))
            items[place] = checked_indices(ids, x.shape[axis], axis)
        axis += widths[place]
    return tuple(items)


@implements(indexing.gather)
def _gather(x: Spec, *arrays: Spec, out: Spec, key: Pattern) -> Run | None:
    def run(x: Any, *arrays: Any, out: Any) -> None:
        if out.numel():
            out.copy_(signed(x)[_tensor_key(x, key, arrays)].reshape(out.shape))

    return run if _is_plain(key, arrays) else None


@implements(indexing.select)
def _select(x: Spec, *arrays: Spec, out: Spec, key: Pattern) -> Run | None:
    def run(x: object, *arrays: object, out: object) -> Any:
        return fill_leading(out, signed(x)[_tensor_key(x, key, arrays)])

    return run if _is_plain(key, arrays) and any(each.ndim for each in arrays) else None


@implements(ops.setitem)
def _setitem(values: Spec, *operands: Spec, out: Spec, key: Pattern) -> Run | None:
    arrays = operands[:-1]
    if not (_is_plain(key, arrays) and any(each.ndim for each in arrays)):
        return None
    dtype = out.dtype
    may_repeat = values.size > 1 and any(each.dtype.kind != "b" for each in arrays)

    def run(values: Any, *operands: Any, out: Any) -> None:
        *arrays, x = operands
        if x.data_ptr() != out.data_ptr():  # The output is staged.
            out.copy_(x)
        values = bits(values, dtype, out.device)
        values, *apart = (_apart(each, out) for each in (values, *arrays))
        index = _tensor_key(out, key, apart)
        try:
            signed(out)[index] = _last_wins(out, index, values) if may_repeat else values
        except RuntimeError as error:
            if "shape" not in str(error) and "size" not in str(error):
                raise
            raise ValueError(f"The values don't fit what the key selects: {error}") from None

    return run


def _apart(operand: Any, x: Any) -> Any:
    shared = isinstance(operand, torch.Tensor) and (operand is x or may_overlap(operand, x))
    return operand.clone() if shared else operand


def _last_wins(x: Any, index: tuple[Any, ...], values: Any) -> Any:
    """The values, with the last for each element in place of its others: PyTorch takes any."""
    places = torch.arange(x.numel(), device=x.device).view(x.shape)[index]
    flat = places.reshape(-1)
    turns = torch.arange(len(flat), device=x.device)
    last = flat.new_zeros(x.numel()).scatter_reduce_(0, flat, turns, "amax")
    spread = values.new_empty(places.shape)
    spread[...] = values
    return spread.view(-1)[last[places]]


@implements(ops.scatter_add)
def _scatter_add(values: Spec, ids: Spec, *, out: Spec, size: int) -> Run | None:
    dtype = widened(out.dtype)

    def run(values: Any, ids: Any, *, out: Any) -> None:
        ids = checked_indices(load(ids, rules.INDEX, out.device), size)
        rows = bits(values, dtype, out.device).expand((*ids.shape, *out.shape[1:]))
        sums = bits(out, dtype, out.device)
        sums.index_add_(0, ids.reshape(-1), rows.reshape(ids.numel(), *out.shape[1:]))
        if sums.itemsize != out.itemsize:
            out.copy_(sums)

    return run


@implements(ops.bincount)
def _bincount(ids: Spec, weights: Spec | None, *, out: Spec, minlength: int) -> Run | None:
    dtype = out.dtype

    def run(ids: Any, weights: Any, *, out: Any) -> None:
        amounts = load(1 if weights is None else weights, dtype, out.device).expand(len(ids))
        out.index_add_(0, ids.long(), amounts)

    return run
