"""The order in memory of the axes of an op's result.

It is NumPy's, since it decides how a later sum is rounded and whether a reshape copies. Each of
NumPy's functions has its own rule, so this asks the function, on small arrays that are laid out
like the operands.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from millstream.kernels.definition import Definition
from millstream.kernels.signature import Form
from millstream.memory.layout import Layout, compacted, dense, memory_order

_LONGEST = 3  # So that an axis is still longer than 1 after a difference has been taken along it.


def arranged(
    kernel: Definition,
    operands: Sequence[Form],
    attributes: Mapping[str, object],
    results: tuple[Layout, ...],
) -> tuple[Layout, ...]:
    """The results, which come in C order, in the order that NumPy gives them."""
    if kernel.model is None or all(each.size in (0, *each.shape, 1) for each in results):
        return results
    layouts = [form for form in operands if isinstance(form, Layout)]
    if kernel.model is elementwise and all(each.row_major for each in layouts):
        return results
    try:
        with np.errstate(all="ignore"):
            found = kernel.model(*map(_miniature, operands), **attributes)
    except (ArithmeticError, IndexError, TypeError, ValueError):
        return results  # An attribute suits only the real lengths.
    arrays = found if isinstance(found, tuple) else (found,) * len(results)
    return tuple(
        dense(result.shape, result.dtype, _order(result, array))
        for result, array in zip(results, arrays, strict=True)
    )


def elementwise(*operands: object, **attributes: object) -> Any:
    """An output as a ufunc would allocate it."""
    arrays = [np.asarray(each) for each in operands if each is not None]
    return np.nditer(
        [*arrays, None], ["zerosize_ok"], op_dtypes=[*[None] * len(arrays), bool]
    ).operands[-1]


def _order(result: Layout, array: Any) -> tuple[int, ...]:
    if np.ndim(array) != len(result.shape):
        return tuple(range(len(result.shape)))
    return memory_order(result.shape, array.strides)


def _miniature(form: Form) -> Any:
    """Indices are zero, and masks are true."""
    if not isinstance(form, Layout):
        return None if form is type(None) else form(0)
    small = compacted(form, tuple(min(length, _LONGEST) for length in form.shape))
    count = (small.high - small.low) // form.dtype.itemsize
    memory = np.full(count, form.dtype.kind not in "iu").astype(form.dtype)
    return np.ndarray(small.shape, form.dtype, memory, -small.low, small.strides)
