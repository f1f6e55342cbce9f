"""Matrix products and their kin."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from millstream.base.errors import ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.arrange import diagonal_of
from millstream.kernels.ops.blas_turns import THREADED_PRODUCTS, in_turn, products
from millstream.kernels.ops.builders import op
from millstream.kernels.ops.computed import computed
from millstream.kernels.ops.ufuncs import loop_dtypes, ufunc_arguments
from millstream.kernels.plans.cache import Plan
from millstream.memory.layout import Layout
from millstream.memory.spec import DType, Shape, Spec

__all__ = ["cov", "dot", "inner", "matmul", "outer", "tensordot", "trace", "vdot"]


def _infer_matmul(a: Spec, b: Spec, *, dtype: DType | None = None) -> Spec:
    return Spec(_product_shape(a, b), loop_dtypes(np.matmul, (a, b), dtype)[-1])


def _small_product(a: Spec, b: Spec, **options: object) -> Shape | None:
    return _product_shape(a, b) if matmul_products(a, b) < THREADED_PRODUCTS else None


def _product_shape(a: Spec, b: Spec) -> Shape:
    if not (a.ndim and b.ndim):
        raise ShapeError("Each operand needs at least one axis. To scale, use multiply().")
    inner = b.shape[-2 if b.ndim > 1 else 0]
    if a.shape[-1] != inner:
        raise ShapeError(f"The left has {a.shape[-1]} columns, but the right has {inner} rows.")
    batch = rules.broadcast(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return *batch, *a.shape[-2:-1], *columns


def _multiplied(a: Any, b: Any, **options: object) -> Any:
    return np.matmul(a, b)


@op(
    ufunc_arguments(np.matmul),
    _infer_matmul,
    arity=2,
    casting="same_kind",
    model=_multiplied,
    shape=_small_product,
)
def matmul(a: Spec, b: Spec, *, out: Spec, dtype: DType | None = None) -> Plan:
    """The matrix product, over any batch axes."""
    product: Any = np.matmul if dtype is None else functools.partial(np.matmul, dtype=dtype)
    if out.dtype == np.float16 and matmul_products(a, b) >= THREADED_PRODUCTS:
        product = _half_product
    return Plan(in_turn(product, matmul_products(a, b)))


def matmul_products(a: Spec | Layout, b: Spec | Layout) -> int:
    """The multiplications for each pair of matrices."""
    return math.prod(a.shape[-2:]) * (b.shape[-1] if len(b.shape) > 1 else 1)


def _half_product(a: Any, b: Any, *, out: Any) -> None:
    """NumPy sums halves in single precision too, but without BLAS."""
    a, b = (each.astype(np.float16, copy=False).astype(np.float32) for each in (a, b))
    out[...] = a @ b


def _contracted(a: Spec, b: Spec, a_axes: object, b_axes: object) -> Shape:
    """The shape that is left when these axes of each are multiplied and summed."""
    a_axes, b_axes = rules.positive_axes(a_axes, a.ndim), rules.positive_axes(b_axes, b.ndim)
    left, right = [a.shape[axis] for axis in a_axes], [b.shape[axis] for axis in b_axes]
    if left != right:
        raise ShapeError(f"The axes to sum have lengths {left} on the left, but {right} opposite.")
    return (
        *(length for axis, length in enumerate(a.shape) if axis not in a_axes),
        *(length for axis, length in enumerate(b.shape) if axis not in b_axes),
    )


@computed(np.dot, writes_out=True, inline=True, blas=products)
def dot(a: Spec, b: Spec, out: object = None) -> Shape:
    if not (a.ndim and b.ndim):
        return a.shape + b.shape
    return _contracted(a, b, -1, max(b.ndim - 2, 0))


@computed(np.inner, inline=True, blas=products)
def inner(a: Spec, b: Spec) -> Shape:
    return _contracted(a, b, -1, -1) if a.ndim and b.ndim else a.shape + b.shape


@computed(np.vdot, inline=True)
def vdot(a: Spec, b: Spec) -> Shape:
    if a.size != b.size:
        raise ShapeError("The operands must have the same number of elements.")
    return ()


@computed(np.outer, writes_out=True, inline=True)
def outer(a: Spec, b: Spec, out: object = None) -> Shape:
    return a.size, b.size


@computed(np.tensordot, inline=True, blas=products, scalars=False)
def tensordot(a: Spec, b: Spec, axes: object = 2) -> Shape:
    if not isinstance(axes, Iterable):
        count = rules.integer(axes, "axes")
        return _contracted(a, b, range(-count, 0), range(count))
    if len(pair := tuple(axes)) != 2:
        raise ShapeError(f"axes= takes a number, or a pair with each operand's axes, not {axes}.")
    return _contracted(a, b, *pair)


@computed(np.trace, inline=True, casts_out=True)
def trace(
    a: Spec,
    offset: object = 0,
    axis1: object = 0,
    axis2: object = 1,
    dtype: object = None,
    out: object = None,
) -> Shape:
    return diagonal_of(rules.as_layout(a), offset, axis1, axis2)[0].shape[:-1]


@computed(np.cov, blas=products, scalars=False, model=None)
def cov(
    m: Spec, y: Spec | None = None, rowvar: bool = True, bias: bool = False, ddof: object = None
) -> Spec:
    given = [m] if y is None else [m, y]
    if any(each.ndim not in (1, 2) or not each.size for each in given):
        raise ShapeError("It takes vectors or matrices that are not empty.")
    if ddof is not None:
        rules.integer(ddof, "ddof")
    # How NumPy turns a single row has changed between versions, so neither way is taken.
    if not rowvar and any(each.ndim == 2 and each.shape[0] == 1 for each in given):
        raise ShapeError("One observation has no covariance. For one variable, pass a vector.")
    tables = [
        (1, each.size) if each.ndim == 1 else each.shape[:: 1 if rowvar else -1] for each in given
    ]
    if len({observations for _, observations in tables}) > 1:
        raise ShapeError("Both must have the same number of observations.")
    count = sum(variables for variables, _ in tables)
    dtype = rules.result_type(*given, Spec((), "float64"))
    return Spec((count, count) if count > 1 else (), dtype)


cov.squeezes = True
