"""What can be known at submit of an op's results, though an operand's shape is dynamic.

The number of axes says whether a result is a scalar, and programs ask for it and for the dtype. So
the op's own `infer` is asked about stand-ins, whose lengths are made up.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from millstream.base.errors import MillstreamError
from millstream.kernels.axis_order import arranged
from millstream.kernels.definition import Definition
from millstream.kernels.signature import spec_of
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout, layout_of
from millstream.memory.outline import Outline

_LENGTH = 64


def outlines(
    kernel: Definition, operands: Sequence[object], attributes: Mapping[str, object], count: int
) -> tuple[Outline, ...]:
    """Of a built-in op's `count` results. Its operands are buffers and scalars."""
    forms = [_form(each) for each in operands]
    arrays = [each for each in forms if isinstance(each, Outline)]
    ordered = all(each.contiguous for each in arrays)
    known = [each.ndim for each in arrays if each.ndim is not None]
    # What holds both with few axes and with many holds with any number.
    guesses = [1] if len(known) == len(arrays) else [1, max(known, default=0) + 3]
    trials = [_trial(kernel, forms, attributes, ndim) for ndim in guesses]
    if any(len(each) != count for each in trials):
        return (Outline(contiguous=kernel.model is None),) * count
    typed = all(each.dtype is not None for each in arrays)
    found = []
    for results in zip(*trials, strict=True):
        ranks = {len(each.shape) for each in results}
        ndim = ranks.pop() if len(ranks) == 1 and not kernel.squeezes else None
        in_order = ordered and all(each.contiguous for each in results)
        contiguous = in_order or ndim in (0, 1) or kernel.model is None
        found.append(Outline(results[0].dtype if typed else None, ndim, contiguous))
    return tuple(found)


def _form(operand: object) -> Outline | type:
    """Only the order of an operand's axes bears on the result's, so gaps are left out."""
    if not isinstance(operand, Buffer):
        return type(operand)
    dtype, ndim, contiguous = operand.outline()
    layout = operand.layout
    return Outline(dtype, ndim, layout.row_major if layout else contiguous or ndim in (0, 1))


def _trial(
    kernel: Definition, forms: Sequence[Outline | type], attributes: Mapping[str, object], ndim: int
) -> tuple[Layout, ...]:
    """The results for stand-ins, which have `ndim` axes where that is unknown. Empty if refused."""
    assert kernel.infer is not None
    stand_ins = [_stand_in(each, ndim) if isinstance(each, Outline) else each for each in forms]
    given = [
        _ones(form) if place in kernel.value_operands else spec_of(form)
        for place, form in enumerate(stand_ins)
    ]
    try:
        found = kernel.infer(*given, **attributes)
    except (MillstreamError, ValueError, Warning):  # The program may make errors of warnings.
        return ()
    specs = found if isinstance(found, tuple) else () if found is None else (found,)
    results = tuple(layout_of(spec.shape, spec.dtype) for spec in specs)
    return arranged(kernel, stand_ins, attributes, results)


def _stand_in(outline: Outline, ndim: int) -> Layout:
    axes = ndim if outline.ndim is None else outline.ndim
    return layout_of((_LENGTH,) * axes, np.dtype(outline.dtype))


def _ones(form: Layout | type) -> Any:
    if isinstance(form, Layout):
        return np.broadcast_to(np.ones((), form.dtype), form.shape)
    return None if form is type(None) else form(1)
