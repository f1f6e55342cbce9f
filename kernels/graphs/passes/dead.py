"""Drop the steps whose results nothing needs, unless they could fail."""

import numpy as np

from millstream.kernels.graphs.program import GraphStep, KernelStep, Program, View, listed


def drop(program: Program) -> str:
    live = program.returned
    kept: list[GraphStep] = []
    dropped: list[GraphStep] = []
    for step in reversed(program.steps):
        needed = any(view.base.external or view.base in live for view in step.writes)
        if needed or step.effects or step.written or _could_fail(step):
            live -= {view.base for view in step.writes if view.whole}
            live |= {view.base for view in step.reads}
            kept.append(step)
        else:
            dropped.append(step)
    program.steps = kept[::-1]
    return f"dropped {listed(dropped[::-1])}" if dropped else "every step is needed"


def _could_fail(step: GraphStep) -> bool:
    if not isinstance(step, KernelStep):
        return step.late  # Its shapes may turn out not to fit.
    strict = not set(step.wrap(np.geterr)().values()) <= {"ignore", "warn"}
    return strict or step.kernel.can_fail or not all(map(_is_number, step.operands))


def _is_number(operand: object) -> bool:
    """Text may not parse, and a Python int may be too large even for a float."""
    if type(operand) is View:
        return operand.layout is not None and operand.layout.dtype.kind not in "SUT"
    return type(operand) is not int or operand.bit_length() <= 64
