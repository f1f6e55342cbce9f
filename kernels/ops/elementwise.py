"""Elementwise ops."""

from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.kernels.kernel import Kernel
from millstream.memory.spec import Spec

_WEAK: dict[str, type] = {"i": int, "f": float, "c": complex}


def from_ufunc(ufunc: np.ufunc) -> Kernel:
    def infer(*specs: Spec) -> Spec:
        try:
            shape = np.broadcast_shapes(*(spec.shape for spec in specs))
        except ValueError:
            raise ShapeError(f"{ufunc.__name__!r} can't broadcast {specs} together.") from None
        dtypes: list[Any] = [_WEAK.get(s.dtype.kind, s.dtype) if s.weak else s.dtype for s in specs]
        try:
            return Spec(shape, ufunc.resolve_dtypes((*dtypes, None))[-1])
        except TypeError as error:
            raise DTypeError(f"{ufunc.__name__!r} can't take {specs}: {error}") from None

    made = Kernel(ufunc.__name__, infer=infer, elementwise=True, casting="same_kind", inline=True)
    made.implement()(ufunc)
    return made


add = from_ufunc(np.add)
subtract = from_ufunc(np.subtract)
multiply = from_ufunc(np.multiply)
divide = from_ufunc(np.divide)
greater = from_ufunc(np.greater)
