"""A small eager launch of a ufunc, which spends more on NumPy's checks than on its loop."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.kernels.loops.lookup import AVAILABLE, NoLoop, Resolved, cast, machine, resolve
from millstream.kernels.signature import Form
from millstream.memory.layout import Layout
from millstream.memory.spec import DType


def is_copy(function: object) -> bool:
    """Whether `function(x, out=out)` has said that it does what `out[...] = x` would."""
    return getattr(function, "is_copy", False) is True


def direct(
    function: Callable[..., object], forms: Sequence[Form], out: Layout
) -> Callable[..., Any] | None:
    """What does the same as a ufunc or a copy does for these operands, and sooner."""
    arrays = [form for form in forms if isinstance(form, Layout)]
    if not (AVAILABLE and out.contiguous and out.size and len(forms) <= 2):
        return None
    if not all(form.contiguous and form.shape in (out.shape, ()) for form in arrays):
        return None
    given = [form.dtype if isinstance(form, Layout) else form for form in forms]
    numbers = [form for form in forms if not isinstance(form, Layout)]
    if len(numbers) > 1 or not {*numbers} <= {int, float}:
        return None
    try:
        resolved = resolve(function, *given) if type(function) is np.ufunc else _copy(out.dtype)
    except NoLoop:
        return None
    # NumPy may take another way through a loop for a single element.
    if not resolved.exact and (
        out.size == 1 or not arrays or not all(each.shape for each in arrays)
    ):
        return None
    strides = []
    for form, dtype in zip(forms, resolved.dtypes, strict=False):
        if isinstance(form, Layout) and form.dtype == dtype:
            strides.append(dtype.itemsize if form.shape else 0)
        elif not isinstance(form, Layout) and dtype.char in "fd":
            strides.append(0)
        else:
            return None
    if out.dtype != resolved.dtypes[-1]:
        return None
    sizes = [dtype.itemsize for dtype in resolved.dtypes]
    name = function.__name__
    return machine.Direct(function, name, resolved.loop, out.size, sizes, [*strides, sizes[-1]])


def _copy(dtype: DType) -> Resolved:
    if dtype.kind not in "biufc" or not dtype.isnative or dtype.itemsize.bit_count() != 1:
        raise NoLoop
    return cast(dtype, dtype)
