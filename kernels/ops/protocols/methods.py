"""Ops for the rest of what a ufunc can do: `reduce` and its other methods, `where=` and `casting=`.

Only NumPy's protocol reaches them, which gives every argument but the operands by keyword.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.base.errors import ShapeError, UsageError
from millstream.kernels.ops import keys, rules
from millstream.kernels.ops.builders import Call, Op, op
from millstream.kernels.ops.computed import by_numpy, computed
from millstream.kernels.ops.index import infer_setitem
from millstream.kernels.ops.reductions import reduced_shape
from millstream.kernels.ops.ufuncs import loop_dtypes
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.spec import Shape, Spec

_NO_INITIAL: Any = object()  # None has a meaning of its own.


def _reduce(
    array: Spec,
    axis: object = 0,
    dtype: object = None,
    keepdims: bool = False,
    initial: object = _NO_INITIAL,
    where: Spec | None = None,
) -> Shape:
    if where is not None:
        rules.check_broadcasts(where.shape, array.shape)
    return reduced_shape(array, rules.optional_axes(axis), keepdims)


def _accumulate(array: Spec, axis: object = 0, dtype: object = None) -> Shape:
    return array.shape


def _outer(a: Spec, b: Spec, dtype: object = None) -> Shape:
    return a.shape + b.shape


def _reduceat(ufunc: np.ufunc, name: str) -> Op[Buffer]:
    def shape(array: Spec, indices: Spec, axis: object = 0, dtype: object = None) -> Spec:
        rules.check_indices(indices)
        if indices.ndim != 1:
            raise ShapeError("The indices must have one axis.")
        axis = rules.positive_axis(rules.integer(axis), array.ndim)
        lengths = (*array.shape[:axis], indices.size, *array.shape[axis + 1 :])
        return Spec(lengths, rules.dtype_from(ufunc.reduceat, array, indices=[0], dtype=dtype))

    return computed(ufunc.reduceat, name=name, casts_out=True)(shape)


def _at(ufunc: np.ufunc, name: str) -> Op[None]:
    count = ufunc.nin - 1  # Of the operands that come with the array: one, or none.

    def arguments(x: Buffer, key: object, *values: object) -> Call:
        pattern, arrays = keys.split(key)
        return (Writes(x), *values, *arrays), {"key": pattern}

    def infer(x: Spec, *others: Spec, key: keys.Pattern) -> None:
        loop_dtypes(ufunc, (x, *others[:count]), None)
        infer_setitem(others[0] if count else Spec((), x.dtype), *others[count:], x, key=key)

    def plan(*specs: Spec, key: keys.Pattern) -> Plan:
        def run(x: Any, *others: Any) -> None:
            apart = [rules.apart(each, x) for each in others]
            ufunc.at(x, keys.join(key, apart[count:]), *apart[:count])

        return Plan(run)

    return op(arguments, infer, Op[None], name=name, inline=False, outputs=0)(plan)


def _call(ufunc: np.ufunc, name: str) -> Op[Buffer]:
    """What the mask spares is kept, so the output is an operand too."""

    def arguments(
        *inputs: object,
        target: object,
        where: object = True,
        dtype: object = None,
        **options: object,
    ) -> Call:
        if target is None and where is not True:
            raise UsageError("With where=, a ufunc needs out= for the elements that it skips.")
        return (*inputs, where, target), {
            **options,
            "dtype": rules.optional_dtype(dtype),
            "out": target,
        }

    def shape(*specs: Spec | None, **options: object) -> Shape:
        return rules.broadcast(*(spec.shape for spec in specs if spec is not None))

    def compute(*operands: object, **options: object) -> Any:
        *inputs, where, target = operands
        if target is None:
            return ufunc(*inputs, **options)
        return ufunc(*inputs, out=np.array(target), where=where, **options)

    return by_numpy(name, compute, arguments, shape, required=ufunc.nin, elementwise=True)


def _by_rule(rule: Callable[..., Shape]) -> Callable[[np.ufunc, str], Op[Buffer]]:
    method = rule.__name__.lstrip("_")
    return lambda ufunc, name: computed(getattr(ufunc, method), name=name, casts_out=True)(rule)


_MAKERS: dict[str, Callable[[np.ufunc, str], Op[Any]]] = {
    "__call__": _call,
    "accumulate": _by_rule(_accumulate),
    "at": _at,
    "outer": _by_rule(_outer),
    "reduce": _by_rule(_reduce),
    "reduceat": _reduceat,
}


@functools.cache
def method_op(ufunc: np.ufunc, method: str) -> Op[Any]:
    """Each is made when it is first used, since few ever are."""
    return _MAKERS[method](ufunc, f"{ufunc.__name__}.{method}")
