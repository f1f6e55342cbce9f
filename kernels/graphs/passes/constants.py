"""Convert, once, the arrays and numbers that every replay would otherwise convert again."""

from typing import Any

import numpy as np

from millstream.kernels.graphs.program import (
    GraphStep,
    KernelStep,
    Program,
    UploadStep,
    View,
    counted,
)
from millstream.memory.layout import layout_like

_WEAK = (int, float, complex)


def fold(program: Program) -> str:
    if not program.on_host:
        return "only for arrays on the host"
    writers = program.writers()
    # A step that is launched anew in each replay needs a buffer.
    pinned = program.returned | {v.base for step in program.steps if step.late for v in step.reads}
    steps: list[GraphStep] = []
    for step in program.steps:
        if isinstance(step, UploadStep) and _fills(step):
            base = step.outs[0].base
            if writers[base] == 1 and base not in pinned:
                base.kind, base.values = "constant", step.values.ravel("K")
                continue
        steps.append(step)
    uploads, program.steps = len(program.steps) - len(steps), steps
    scalars = sum(_convert_scalars(step) for step in steps if isinstance(step, KernelStep))
    return f"folded {counted(uploads, 'upload')} and {counted(scalars, 'scalar')}"


def _fills(step: UploadStep) -> bool:
    out = step.outs[0]
    exact = out.layout is layout_like(step.values)
    return out.base.kind == "temporary" and out == out.base.root and exact


def _convert_scalars(step: KernelStep) -> int:
    """A ufunc takes as long to convert a Python number as to add a thousand floats."""
    ufunc = step.kernel.ufunc
    places = [place for place, each in enumerate(step.operands) if type(each) in _WEAK]
    if ufunc is None or step.attributes or not step.binding.as_defined:
        return 0
    if len(places) in (0, len(step.operands)):
        return 0
    outs = (None,) * ufunc.nout
    loop = ufunc.resolve_dtypes((*map(_dtype, step.operands), *outs))
    operands = list(step.operands)
    try:
        with np.errstate(all="raise"):
            for place in places:
                operands[place] = np.array(operands[place], loop[place])
        if ufunc.resolve_dtypes((*map(_dtype, operands), *outs)) != loop:
            return 0
    except (ArithmeticError, TypeError, ValueError):
        return 0
    if any(dtype.kind not in "biufc" for dtype in loop):
        return 0
    step.operands = operands
    return len(places)


def _dtype(operand: object) -> Any:
    if type(operand) is View:
        return operand.layout.dtype  # type: ignore[union-attr]
    return type(operand) if type(operand) in _WEAK else np.asarray(operand).dtype
