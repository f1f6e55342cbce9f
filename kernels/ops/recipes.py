"""The loops that each built-in op comes to. They give the very bits of the op's own plan.

Each rule takes the forms of the operands, the output's layout and the attributes. It must go by
dtypes and numbers of axes alone, since its recipe serves arrays of any lengths.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from millstream.kernels.definition import Definition
from millstream.kernels.loops import lookup
from millstream.kernels.loops.machine import (
    Elementwise,
    Indexed,
    Masked,
    Product,
    Recipe,
    Reduction,
)
from millstream.kernels.ops.blas_turns import THREADED_PRODUCTS
from millstream.kernels.ops.keys import ARRAY, Pattern
from millstream.kernels.signature import Form
from millstream.memory.layout import Layout
from millstream.memory.spec import Shape, as_integers
from millstream.memory.views import normalize_axes

UNEVEN = ("fmax", "fmin")
"""NumPy's loops for these choose between 0.0 and -0.0 by how near an element is to their end."""

# An older NumPy sums a long row in pieces, and its `dot` reports no floating-point errors.
_IS_RECENT = np.lib.NumpyVersion(np.__version__) >= "2.3.0"


def _dtype(form: Form) -> Any:
    """A Python number has none, and takes the other operand's."""
    if isinstance(form, Layout):
        return form.dtype
    return form if form in (int, float, complex) else np.dtype(form)


def _ufunc(ufunc: Any, *forms: Form, out: Layout, **attributes: object) -> Recipe:
    if attributes or ufunc is None or ufunc.__name__ in UNEVEN:
        return Elementwise(None)
    if not any(isinstance(form, Layout) for form in forms):
        return Elementwise(None)
    return Elementwise(lookup.of_ufunc(ufunc, *map(_dtype, forms), out=out.dtype))


def _copy(x: Form, *masked: Form, out: Layout, order: str = "K", **_: object) -> Recipe | None:
    if order in "FA":  # A recipe's results are in C order.
        return None
    source = _dtype(x)
    if not isinstance(source, np.dtype) and lookup.is_plain(out.dtype):
        source = np.result_type(source(), out.dtype)
        if source != out.dtype:
            return Elementwise(None)
    is_plain = isinstance(source, np.dtype) and not masked
    return Elementwise(lookup.cast(source, out.dtype) if is_plain else None)


def _full(value: Form, *, out: Layout, **_: object) -> Recipe | None:
    return _copy(value, out=out)


def scalar_power(*forms: Form, out: Layout) -> Recipe:
    return Elementwise(lookup.scalar_power(*map(_dtype, forms), out=out.dtype))


def _where(*forms: Form, out: Layout) -> Recipe:
    return Elementwise(lookup.choice(*map(_dtype, forms), out=out.dtype))


def _clip(x: Form, *bounds: Form, out: Layout) -> Recipe:
    is_plain = isinstance(x, Layout) and x.dtype.kind in "iuf" and type(None) not in bounds
    return _ufunc(lookup.numpys("clip") if is_plain else None, x, *bounds, out=out)


def _relu(x: Form, *, out: Layout) -> Recipe:
    dtype = out.dtype
    loop = lookup.of_ufunc(np.maximum, _dtype(x), dtype, out=dtype)
    return Elementwise(loop, np.zeros((), dtype)[()])


def _product(a: Form, b: Form, *, out: Layout, is_dot: bool, **attributes: object) -> Recipe | None:
    if not (isinstance(a, Layout) and isinstance(b, Layout) and a.shape and b.shape) or attributes:
        return None
    loop = None
    if a.dtype == b.dtype == out.dtype and out.dtype.char in "bhilqBHILQfdFD":
        loop = lookup.of_ufunc(np.matmul, a.dtype, b.dtype, out=out.dtype)
    if loop is not None and is_dot:
        loop = loop.named("dot" if _IS_RECENT else None)
    return Product(loop, THREADED_PRODUCTS, is_dot)  # The plan of a larger one has it take turns.


def _reduce(
    ufunc: Any, x: Form, *, out: Layout, axis: Any, keepdims: bool, **_: object
) -> Recipe | None:
    if not (isinstance(x, Layout) and x.shape):
        return None
    is_mean, result = ufunc is np.mean, out.dtype
    ufunc = np.add if is_mean else ufunc
    loop = divide = None
    if result.kind in "biu" and not is_mean:
        loop = lookup.of_ufunc(ufunc, result, result, out=result)
        if x.dtype != result:
            conversion = lookup.cast(x.dtype, result)
            loop = loop and conversion and loop.after({1: conversion})
    elif result.char in "fd" and x.dtype == result and _IS_RECENT:
        loop = lookup.of_ufunc(ufunc, result, result, out=result)
        divide = lookup.of_ufunc(np.divide, result, result, out=result) if is_mean else None
    start = None if ufunc.identity is None or loop is None else result.type(ufunc.identity)
    copying, loop = lookup.cast(result, result), loop and loop.after({}).named("reduce")
    return Reduction(loop, copying, _axes(x, axis), keepdims, start, divide)


def like_a_reduction(
    x: Form, *, axis: Any = None, keepdims: bool = False, **_: object
) -> Recipe | None:
    """It has no loop, but its plan serves any lengths."""
    if not (isinstance(x, Layout) and x.shape):
        return None
    return Reduction(None, None, _axes(x, axis), keepdims, None)


def _axes(x: Layout, axis: Any) -> Shape:
    ndim = len(x.shape)
    return tuple(range(ndim)) if axis is None else normalize_axes(as_integers(axis), ndim)


def _take(x: Form, ids: Form, *, out: Layout, axis: int | None, mode: str) -> Recipe | None:
    if not (isinstance(x, Layout) and _is_index(ids) and x.shape and mode == "raise"):
        return None
    loop = None if axis is None and len(x.shape) > 1 else lookup.cast(x.dtype, x.dtype)
    return loop and Indexed(loop, (axis or 0) % len(x.shape), table=0, picked=0b01)


def _scatter_add(values: Form, ids: Form, *, out: Layout, size: int) -> Recipe | None:
    if not (isinstance(values, Layout) and values.dtype == out.dtype and _is_index(ids)):
        return None
    loop = lookup.of_ufunc(np.add, out.dtype, out.dtype, out=out.dtype)
    return Indexed(loop, 0, table=2, picked=0b101) if loop and loop.exact else None


def selection(x: Form, *arrays: Form, out: Layout, key: Pattern) -> Recipe | None:
    is_plain = isinstance(x, Layout) and lookup.cast(x.dtype, x.dtype) and key == (ARRAY,)
    return Masked(out.dtype, assigns=False) if is_plain and _is_mask(arrays[0]) else None


def _setitem(values: Form, *others: Form, out: Layout, key: Pattern) -> Recipe | None:
    if not (isinstance(values, Layout) and values.dtype == out.dtype and key == (ARRAY,)):
        return None
    loop = lookup.cast(out.dtype, out.dtype)
    if loop and _is_mask(others[0]):
        return Masked(out.dtype, assigns=True)
    return Indexed(loop, 0, table=3, picked=0b10) if loop and _is_index(others[0]) else None


def _is_mask(form: Form) -> bool:
    return isinstance(form, Layout) and form.dtype.kind == "b"


def _is_index(form: Form) -> bool:
    return isinstance(form, Layout) and form.dtype == np.intp


_RULES: dict[str, Any] = {
    **dict.fromkeys(["ascontiguousarray", "astype", "copy", "copyto"], _copy),
    **dict.fromkeys(["argmax", "argmin", "count_nonzero", "std", "var"], like_a_reduction),
    "all": functools.partial(_reduce, np.logical_and),
    "any": functools.partial(_reduce, np.logical_or),
    "clip": _clip,
    "dot": functools.partial(_product, is_dot=True),
    "full": _full,
    "matmul": functools.partial(_product, is_dot=False),
    "max": functools.partial(_reduce, np.maximum),
    "mean": functools.partial(_reduce, np.mean),
    "min": functools.partial(_reduce, np.minimum),
    "prod": functools.partial(_reduce, np.multiply),
    "relu": _relu,
    "scatter_add": _scatter_add,
    "setitem": _setitem,
    "sum": functools.partial(_reduce, np.add),
    "take": _take,
    "where": _where,
}


def attach(ops: Mapping[str, Any]) -> None:
    for op in ops.values():
        if isinstance(op, Definition) and (op.elementwise or op.name in _RULES):
            op.recipe = _RULES.get(op.name) or functools.partial(_ufunc, op.ufunc)
