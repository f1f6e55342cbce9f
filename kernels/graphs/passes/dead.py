"""Drop the steps whose results nothing needs, unless they could fail."""

import numpy as np

from millstream.kernels.graphs.core import GraphStep, KernelStep, View, survey
from millstream.kernels.graphs.program import (
    Program,
    listed,
)


def drop(program: Program) -> str:
    bases = survey(program.steps)
    live = program.returned | {base for base in bases if base.external}
    if not any(base.is_overwritten or (base.ends_unread and base not in live) for base in bases):
        return "every step is needed"
    kept: list[GraphStep] = []
    dropped: list[GraphStep] = []
    for step in reversed(program.steps):
        if not live.isdisjoint(step.targets) or step.effects or step.written or _could_fail(step):
            live.difference_update(step.replaced)
            live.update(step.sources)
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
