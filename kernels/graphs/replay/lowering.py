"""The walks that each built-in op comes to. They give the very bits of the op's own plan."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from millstream.kernels import ops
from millstream.kernels.definition import Definition
from millstream.kernels.loops import walks
from millstream.kernels.loops.lookup import NoLoop, cast, choice, numpys, resolve
from millstream.kernels.loops.walks import Place, Walk
from millstream.kernels.ops.blas_turns import THREADED_PRODUCTS
from millstream.kernels.ops.builders import UNEVEN
from millstream.kernels.ops.products import matmul_products
from millstream.kernels.plans.binding import CHEAP_ELEMENTS
from millstream.kernels.signature import spec_of
from millstream.memory.spec import DType
from millstream.memory.views import normalize_axes

_clip = numpys("clip")
_WEAK = (int, float, complex)


def lower(
    kernel: Definition,
    operands: Sequence[object],
    out: Place,
    attributes: Mapping[str, object],
    whole: int,
) -> list[Walk]:
    """The operands are places and scalars, maybe pieces of a launch of `whole` elements."""
    if kernel.ufunc is not None and not attributes:
        return [_ufunc(kernel.ufunc, *operands, out=out)]
    if kernel in _RULES and kernel.casts_out and _is_cast(kernel, operands, out, attributes):
        raise NoLoop
    if kernel not in _RULES or not any(type(each) is Place for each in operands):
        return _fill(kernel, operands, out)
    return _RULES[kernel](*operands, out=out, whole=whole, **attributes)


def _is_cast(
    kernel: Definition, operands: Sequence[object], out: Place, attributes: Mapping[str, object]
) -> bool:
    """Whether the output is of another dtype than the op's own result."""
    assert kernel.infer is not None
    forms = [each.layout if type(each) is Place else type(each) for each in operands]
    return bool(kernel.infer(*map(spec_of, forms), **attributes).dtype != out.layout.dtype)


def _ufunc(ufunc: Any, *operands: Any, out: Place) -> Walk:
    if ufunc.__name__ in UNEVEN or not any(type(each) is Place for each in operands):
        raise NoLoop
    resolved = resolve(ufunc, *map(_dtype, operands))
    places = map(_place, operands, resolved.dtypes)
    # With a scalar, these loops leave their vector path.
    return walks.elementwise(resolved, *places, out, spread=ufunc in (np.maximum, np.minimum))


def _dtype(operand: object) -> Any:
    if type(operand) is Place:
        return operand.layout.dtype
    return type(operand) if type(operand) in _WEAK else np.asarray(operand).dtype


def _place(operand: object, dtype: DType) -> Place:
    return operand if type(operand) is Place else walks.constant(operand, dtype)


def _copy(x: Place, *masked: object, out: Place, **_: object) -> list[Walk]:
    if masked:
        raise NoLoop
    return [walks.copy(x, out)]


def _fill(kernel: Definition, operands: Sequence[Any], out: Place) -> list[Walk]:
    """A copy of a scalar, if that needs no unsafe cast."""
    if _RULES.get(kernel) is not _copy or len(operands) > 1 or out.layout.dtype.kind not in "biufc":
        raise NoLoop
    if np.result_type(operands[0], out.layout.dtype) != out.layout.dtype:
        raise NoLoop
    return [walks.copy(walks.constant(operands[0], out.layout.dtype), out)]


def _where(*operands: object, out: Place, whole: int) -> list[Walk]:
    if out.layout.dtype.kind not in "biufc":
        raise NoLoop
    resolved = choice(out.layout.dtype)
    return [walks.elementwise(resolved, *map(_place, operands, resolved.dtypes), out)]


def _clipped(x: object, low: object, high: object, *, out: Place, whole: int) -> list[Walk]:
    if low is None or high is None or type(x) is not Place or x.layout.dtype.kind != "f":
        raise NoLoop
    if _clip is None:
        raise NoLoop
    return [_ufunc(_clip, x, low, high, out=out)]


def _relu(x: Place, *, out: Place, whole: int) -> list[Walk]:
    if x.layout.dtype.char in "fd" and whole > CHEAP_ELEMENTS:
        return _clipped(x, 0, np.inf, out=out, whole=whole)
    return [_ufunc(np.maximum, x, np.zeros((), x.layout.dtype), out=out)]


def _matmul(
    a: Place, b: Place, *, out: Place, whole: int, dtype: DType | None = None
) -> list[Walk]:
    if dtype is not None or out.layout.dtype.char not in "?bhilqBHILQfdFD":
        raise NoLoop
    if matmul_products(a.layout, b.layout) >= THREADED_PRODUCTS:
        raise NoLoop  # The op's own plan has it take its turn.
    return [walks.product(resolve(np.matmul, a.layout.dtype, b.layout.dtype), a, b, out)]


def _reduce(ufunc: np.ufunc, x: Place, *, out: Place, axis: Any, **_: Any) -> list[Walk]:
    ndim, dtype = len(x.layout.shape), out.layout.dtype
    if not ndim:
        raise NoLoop
    axes = tuple(range(ndim)) if axis is None else normalize_axes(axis, ndim)
    return walks.reduction(resolve(ufunc, dtype, dtype), x, out, axes, ufunc.identity)


def _mean(x: Place, *, out: Place, **attributes: object) -> list[Walk]:
    total = _reduce(np.add, x, out=out, **attributes)
    count = x.layout.size // out.layout.size
    # The op divides in double precision, which rounds the same while the count is exact in single.
    if out.layout.dtype.char not in "fd" or count > 1 << 24:
        raise NoLoop
    return [*total, _ufunc(np.divide, out, count, out=out)]


def _take(
    x: object, ids: object, *, out: Place, whole: int, axis: int | None, mode: str
) -> list[Walk]:
    if not (type(x) is type(ids) is Place and x.layout.shape and mode == "raise"):
        raise NoLoop
    if axis is None and len(x.layout.shape) > 1:
        raise NoLoop
    copying = cast(x.layout.dtype, x.layout.dtype)
    return [walks.indexed(copying, (x, out), x, ids, (axis or 0) % len(x.layout.shape))]


def _scatter_add(values: object, ids: object, *, out: Place, whole: int, size: int) -> list[Walk]:
    if not type(values) is type(ids) is Place:
        raise NoLoop
    adding = resolve(np.add, out.layout.dtype, out.layout.dtype)
    return [walks.indexed(adding, (out, values, out), out, ids, 0)]


_RULES: dict[Definition, Callable[..., list[Walk]]] = {
    ops.all: functools.partial(_reduce, np.logical_and),
    ops.any: functools.partial(_reduce, np.logical_or),
    ops.ascontiguousarray: _copy,
    ops.astype: _copy,
    ops.clip: _clipped,
    ops.copy: _copy,
    ops.copyto: _copy,
    ops.matmul: _matmul,
    ops.max: functools.partial(_reduce, np.maximum),
    ops.mean: _mean,
    ops.min: functools.partial(_reduce, np.minimum),
    ops.prod: functools.partial(_reduce, np.multiply),
    ops.relu: _relu,
    ops.scatter_add: _scatter_add,
    ops.sum: functools.partial(_reduce, np.add),
    ops.take: _take,
    ops.where: _where,
}
