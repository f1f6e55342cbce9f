"""Matrix products."""

import functools
import math
from typing import Any

import numpy as np

from millstream.base.errors import ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.defining import op
from millstream.kernels.ops.multipass import workspace_for
from millstream.kernels.ops.ufuncs import loop_dtypes, ufunc_arguments
from millstream.kernels.plans import Plan
from millstream.memory.spec import DType, Spec
from millstream.memory.views import can_reshape

__all__ = ["matmul"]


def _infer_matmul(a: Spec, b: Spec, *, dtype: DType | None = None) -> Spec:
    if not (a.ndim and b.ndim):
        raise ShapeError("Each operand needs at least one axis. To scale, use multiply().")
    inner = b.shape[-2 if b.ndim > 1 else 0]
    if a.shape[-1] != inner:
        raise ShapeError(f"The left has {a.shape[-1]} columns, but the right has {inner} rows.")
    batch = rules.broadcast(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return Spec((*batch, *a.shape[-2:-1], *columns), loop_dtypes(np.matmul, (a, b), dtype)[-1])


@op(ufunc_arguments(np.matmul), _infer_matmul, arity=2, casting="same_kind")
def matmul(a: Spec, b: Spec, *, out: Spec, dtype: DType | None = None) -> Plan:
    """The matrix product, over any batch axes."""
    product: Any = np.matmul if dtype is None else functools.partial(np.matmul, dtype=dtype)
    if out.dtype == np.float16:
        product = _half_product
    if a.ndim <= 2 or b.ndim > 2 or not a.size:
        return Plan(product)

    # Every matrix on the left meets the same one, so they are the rows of one large product.
    rows = math.prod(a.shape[:-1])
    left, result = (rows, a.shape[-1]), (rows, *b.shape[1:])
    if not can_reshape(rules.as_layout(out), result):
        return Plan(product)

    def run(a: Any, b: Any, *, out: Any, workspace: Any = None) -> None:
        if workspace is not None:
            workspace[...] = a
            a = workspace
        product(a.reshape(left), b, out=out.reshape(result))

    in_place = can_reshape(rules.as_layout(a), left)
    return Plan(run, workspace=None if in_place else workspace_for(a.shape, a.dtype, a))


def _half_product(a: Any, b: Any, *, out: Any) -> None:
    """NumPy sums halves in single precision too, but without BLAS."""
    a, b = (each.astype(np.float16, copy=False).astype(np.float32) for each in (a, b))
    out[...] = a @ b
