"""Running several passes over an array in blocks, so that all but the first find it in cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.kernels.ops import rules
from millstream.kernels.plans.binding import CHEAP_ELEMENTS
from millstream.kernels.plans.cache import Plan
from millstream.memory.spec import DType, Spec

BLOCK_BYTES = 128 << 10
"""A few arrays of this size fit a core's second-level cache."""


def blocks(operands: Sequence[Any], out: Any, dtypes: Sequence[DType], length: int) -> Any:
    """A context manager that iterates over flat pieces of the operands and `out`, in `dtypes`.

    It broadcasts, and copies what overlaps `out`, unless that is the very same elements. So a step
    must not read an operand after it has written the output.
    """
    flags: list[Any] = [["readonly", "overlap_assume_elementwise"]] * len(operands)
    return np.nditer(
        [*operands, out],
        ["external_loop", "buffered", "zerosize_ok", "copy_if_overlap"],
        [*flags, ["writeonly", "overlap_assume_elementwise"]],
        dtypes,
        casting="unsafe",
        buffersize=length,
    )


def blockwise(
    step: Callable[..., object], out: Spec, *, spares: int, dtype: DType | None = None
) -> Plan:
    """A plan that calls `step(x, out, *scratch)` on blocks of `dtype`, and gives no warnings."""
    dtype = rules.working(out.dtype) if dtype is None else dtype
    length = max(1, min(out.size, BLOCK_BYTES // dtype.itemsize))

    def run(x: Any, *, out: Any, workspace: Any = None) -> None:
        if workspace is None:
            workspace = np.empty((spares, length), dtype)
        with np.errstate(all="ignore"), blocks([x], out, [dtype, dtype], length) as pieces:
            for source, target in pieces:
                step(source, target, *workspace[:, : len(source)])

    return Plan(run, workspace=workspace_for((spares, length), dtype, out))


def rowwise(step: Callable[..., object], x: Spec, out: Spec, axes: range, *, spares: int) -> Plan:
    """A plan that calls `step(x, out, *scratch, *other_operands)` on blocks of whole lines.

    Each block has three axes: the middle one stands for `axes`, and the last for those after them.
    `x` and `out` must be contiguous. The step's may be one array, and it gives no warnings.
    """
    if not out.size:
        return Plan(lambda *operands, out: None)
    dtype = rules.working(out.dtype)
    line = math.prod(x.shape[axes.start : axes.stop]), math.prod(x.shape[axes.stop :])
    count = x.size // math.prod(line)
    height = max(1, min(count, BLOCK_BYTES // (math.prod(line) * dtype.itemsize)))
    converts = not x.dtype == out.dtype == dtype
    scratch_shape = (spares + converts, height, *line)

    def run(x: Any, *others: Any, out: Any, workspace: Any = None) -> None:
        if workspace is None:
            workspace = np.empty(scratch_shape, dtype)
        x, out = np.asarray(x).reshape(count, *line), out.reshape(count, *line)
        with np.errstate(all="ignore"):
            for start in range(0, count, height):
                source, target = x[start : start + height], out[start : start + height]
                scratch = workspace[:, : len(source)]
                if converts:
                    scratch[0] = source
                    step(scratch[0], *scratch, *others)
                    target[...] = scratch[0]
                else:
                    step(source, target, *scratch, *others)

    return Plan(run, workspace=workspace_for(scratch_shape, dtype, out))


def workspace_for(shape: tuple[int, ...], dtype: DType, out: Spec) -> Spec | None:
    """None for a small launch, to which a temporary costs less than pool memory does."""
    return Spec(shape, dtype) if out.size > CHEAP_ELEMENTS and all(shape) else None
