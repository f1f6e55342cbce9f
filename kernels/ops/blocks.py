"""Running several passes over an array in blocks, so that all but the first find it in cache."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.kernels.binding import CHEAP_ELEMENTS
from millstream.kernels.plans import Plan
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


def blockwise(step: Callable[..., object], out: Spec, dtype: DType, spares: int) -> Plan:
    """A plan that calls `step(x, out, *scratch)` on blocks of `dtype`, and gives no warnings."""
    length = max(1, min(out.size, BLOCK_BYTES // dtype.itemsize))

    def run(x: Any, *, out: Any, workspace: Any = None) -> None:
        if workspace is None:
            workspace = np.empty((spares, length), dtype)
        with np.errstate(all="ignore"), blocks([x], out, [dtype, dtype], length) as pieces:
            for source, target in pieces:
                step(source, target, *workspace[:, : len(source)])

    return Plan(run, workspace=workspace_for((spares, length), dtype, out))


def workspace_for(shape: tuple[int, ...], dtype: DType, out: Spec) -> Spec | None:
    """None for a small launch, to which a temporary costs less than pool memory does."""
    return Spec(shape, dtype) if out.size > CHEAP_ELEMENTS and all(shape) else None
