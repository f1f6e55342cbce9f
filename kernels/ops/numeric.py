"""Ops on complex numbers, differences and closeness."""

from typing import Any

import numpy as np

from millstream.base.errors import ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Viewing
from millstream.kernels.ops.computed import computed
from millstream.memory.spec import Shape, Spec, is_bfloat16

__all__ = ["allclose", "angle", "array_equal", "diff", "imag", "isclose", "nan_to_num", "real"]

_ELEMENTWISE: dict[str, Any] = {"inline": True, "elementwise": True}
# The defaults of two operands. A rule gets their specs.
_RTOL: Any = 1e-5
_ATOL: Any = 1e-8
_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")


@computed(np.real, Viewing, **_ELEMENTWISE)
def real(val: Spec) -> Shape:
    return val.shape


@computed(np.imag, Viewing, **_ELEMENTWISE)
def imag(val: Spec) -> Shape:
    return val.shape


real.views(lambda val: val.real)
imag.views(lambda val: val.imag)


@computed(np.angle, **_ELEMENTWISE)
def angle(z: Spec, deg: bool = False) -> Shape:
    return z.shape


def _nan_to_num(x: Any, **options: Any) -> Any:
    """NumPy leaves bfloat16 as it is, and float32's largest number would round to infinity."""
    if not (isinstance(x, np.ndarray) and is_bfloat16(x.dtype)):
        return np.nan_to_num(x, **options)
    finite = np.nan_to_num(x.astype(np.float32), **options)
    return np.clip(finite, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16).astype(x.dtype)


@computed(_nan_to_num, **_ELEMENTWISE)
def nan_to_num(x: Spec, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Shape:
    if any(map(np.ndim, (nan, posinf, neginf))):
        raise ShapeError("nan=, posinf= and neginf= are single numbers. For arrays, use where().")
    return x.shape


@computed(np.isclose, **_ELEMENTWISE)
def isclose(
    a: Spec, b: Spec, rtol: Spec = _RTOL, atol: Spec = _ATOL, equal_nan: bool = False
) -> Shape:
    return rules.broadcast(a.shape, b.shape, rtol.shape, atol.shape)


@computed(np.allclose, inline=True)
def allclose(
    a: Spec, b: Spec, rtol: Spec = _RTOL, atol: Spec = _ATOL, equal_nan: bool = False
) -> Shape:
    rules.broadcast(a.shape, b.shape, rtol.shape, atol.shape)
    return ()


@computed(np.array_equal, inline=True)
def array_equal(a1: Spec, a2: Spec, equal_nan: bool = False) -> Spec:
    return Spec((), bool)


def _differenced(a: Any, prepend: Any, append: Any, *, n: Any = 1, axis: Any = -1) -> Any:
    ends = {"prepend": prepend, "append": append}
    return np.diff(a, 1, axis, **{name: end for name, end in ends.items() if end is not None})


@computed(np.diff, Viewing, model=_differenced)
def diff(
    a: Spec, n: Any = 1, axis: Any = -1, prepend: Spec | None = None, append: Spec | None = None
) -> Shape:
    if not rules.integer(n, "n"):
        return a.shape
    axis = rules.positive_axis(rules.integer(axis), a.ndim)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    for end in filter(None, (prepend, append)):
        shape = end.shape or (*before, 1, *after)
        if (len(shape), shape[:axis], shape[axis + 1 :]) != (a.ndim, before, after):
            raise ShapeError(f"prepend= and append= must match the array but along axis {axis}.")
        length += shape[axis]
    return (*before, max(length - n, 0), *after)


diff.views(lambda a, *ends, n=1, axis=-1: None if rules.integer(n, "n") else a)
