"""The standard's functions that have no op of their name, or that differ from that op."""

from typing import Any, NamedTuple

import numpy as np

from millstream.base.errors import UsageError
from millstream.kernels import ops
from millstream.kernels.launch.call import stream_for
from millstream.kernels.ops import rules
from millstream.kernels.ops.array_api.creation import asarray
from millstream.memory import views
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout
from millstream.memory.spec import as_integers

__all__ = [
    "argsort",
    "broadcast_arrays",
    "clip",
    "expand_dims",
    "meshgrid",
    "moveaxis",
    "permute_dims",
    "reshape",
    "searchsorted",
    "sort",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "vecdot",
]

permute_dims = ops.transpose
vecdot = ops.linalg.vecdot


def clip(x: Any, /, min: Any = None, max: Any = None) -> Buffer:
    """The result has the dtype of `x`, where NumPy's is promoted with the bounds'."""
    clipped = ops.clip(x, min, max)
    if rules.known_dtype(x) is None and {type(min), type(max)} <= {int, float, type(None)}:
        return clipped  # The dtype is not known yet, but Python's numbers don't widen it.
    return clipped.astype(x.dtype, copy=False)


def expand_dims(x: Buffer, /, axis: Any = 0) -> Buffer:
    return ops.expand_dims(x, axis)


def moveaxis(x: Any, source: Any, destination: Any, /) -> Any:
    return np.moveaxis(x, source, destination)


def unstack(x: Buffer, /, *, axis: int = 0) -> tuple[Buffer, ...]:
    return tuple(moveaxis(x, axis, 0))


def reshape(x: Buffer, /, shape: Any, *, copy: bool | None = None) -> Buffer:
    if copy:
        return ops.copy(x, "C").reshape(shape)
    if copy is None:
        return ops.reshape(x, shape)
    lengths = as_integers(shape)

    def step(layout: Layout) -> views.Moved:
        if not (layout.contiguous or views.can_reshape(layout, lengths)):
            raise UsageError("reshape() has to copy here. Pass copy=None to allow that.")
        return views.reshape(layout, lengths)

    return x.view_as(step, x.outline()._replace(ndim=len(lengths)))


def broadcast_arrays(*arrays: Any) -> list[Buffer]:
    device = stream_for(None, *arrays).context.device
    buffers = [x if isinstance(x, Buffer) else asarray(x, device=device) for x in arrays]
    shape = rules.broadcast(*(each.shape for each in buffers))
    return [each if each.shape == shape else ops.broadcast_to(each, shape) for each in buffers]


def meshgrid(*arrays: Buffer, indexing: str = "xy") -> list[Buffer]:
    axes = list(range(len(arrays)))
    if rules.one_of(indexing, "indexing", ("xy", "ij")) == "xy":
        axes[:2] = axes[1::-1]
    lines = [
        ops.reshape(each, [-1 if axis == own else 1 for axis in range(len(axes))])
        for own, each in zip(axes, arrays, strict=True)
    ]
    return [each.copy() for each in broadcast_arrays(*lines)]


def sort(x: Buffer, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Buffer:
    ascending = ops.sort(x, axis, stable=stable)
    return ops.flip(ascending, axis) if descending else ascending


def argsort(
    x: Buffer, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Buffer:
    if not descending:
        return ops.argsort(x, axis, stable=stable)
    # Reversed before the sort and after it, equal elements keep their order.
    from_end = ops.flip(ops.argsort(ops.flip(x, axis), axis, stable=stable), axis)
    if x.layout is not None:
        return x.shape[axis] - 1 - from_end
    return ops.sum(ops.ones_like(from_end), axis, keepdims=True) - 1 - from_end


def searchsorted(
    x1: Buffer, x2: Any, /, *, side: str = "left", sorter: Buffer | None = None
) -> Buffer:
    return ops.searchsorted(x1 if sorter is None else ops.take(x1, sorter, 0), x2, side)


def pinv(x: Buffer, /, *, rtol: Any = None) -> Buffer:
    """By default the tolerance suits the dtype, where NumPy's is one number for all."""
    return ops.linalg.pinv(x, rtol=rtol)


class UniqueAllResult(NamedTuple):
    values: Buffer
    indices: Buffer
    inverse_indices: Buffer
    counts: Buffer


class UniqueCountsResult(NamedTuple):
    values: Buffer
    counts: Buffer


class UniqueInverseResult(NamedTuple):
    values: Buffer
    inverse_indices: Buffer


def unique_values(x: Buffer, /) -> Buffer:
    return ops.unique(x, equal_nan=False)


def unique_counts(x: Buffer, /) -> UniqueCountsResult:
    return UniqueCountsResult(*ops.unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: Buffer, /) -> UniqueInverseResult:
    values, inverse = ops.unique(x, return_inverse=True, equal_nan=False)
    return UniqueInverseResult(values, _shaped_like(x, inverse))


def unique_all(x: Buffer, /) -> UniqueAllResult:
    values, indices, inverse, counts = ops.unique(x, True, True, True, equal_nan=False)
    return UniqueAllResult(values, indices, _shaped_like(x, inverse), counts)


def _shaped_like(x: Buffer, inverse: Buffer) -> Buffer:
    """All the results of `unique` have dynamic shapes, though this one's is that of `x`."""
    known = rules.known(x)
    return inverse if known is None else ops.copyto(ops.zeros_like(x, rules.INDEX, "C"), inverse)
