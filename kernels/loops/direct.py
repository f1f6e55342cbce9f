"""A small eager launch of a ufunc, which spends more on NumPy's checks than on its loop."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.kernels.loops.resolving import NoLoop, machine, resolve
from millstream.kernels.signature import Form
from millstream.memory.spec import Layout


def direct(ufunc: np.ufunc, forms: Sequence[Form], out: Layout) -> Callable[..., Any] | None:
    """What does the same as the ufunc for these operands, and sooner."""
    if not out.contiguous or out.size < 2:
        return None
    given: list[Any] = []
    for form in forms:
        if isinstance(form, Layout) and form.contiguous and form.shape == out.shape:
            given.append(form.dtype)
        elif form is int or form is float:
            given.append(form)
        else:
            return None
    try:
        resolved = resolve(ufunc, *given)
    except NoLoop:
        return None
    strides = []
    for each, dtype in zip((*given, out.dtype), resolved.dtypes, strict=True):
        if type(each) is not type and each == dtype:
            strides.append(dtype.itemsize)
        elif type(each) is type and dtype.char in "fd":
            strides.append(0)
        else:
            return None
    if not any(strides[:-1]):
        return None
    sizes = [dtype.itemsize for dtype in resolved.dtypes]
    return machine.Direct(ufunc, ufunc.__name__, resolved.loop, out.size, sizes, strides)
