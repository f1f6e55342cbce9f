"""In a group of one there is nobody to wait for, so a reduction or a broadcast is a plain copy."""

from millstream.kernels.graphs.core import GraphStep
from millstream.kernels.graphs.program import CollectiveStep, CopyStep, Program, counted


def simplify(program: Program) -> str:
    if not program.communicates:
        return "none"
    copies = {step: _copy(step) for step in program.steps if _is_copy(step)}
    program.steps = [copies.get(step, step) for step in program.steps]
    return f"{counted(len(copies), 'collective')} with no peer to wait for" if copies else "none"


def _is_copy(step: GraphStep) -> bool:
    if not isinstance(step, CollectiveStep) or len(step.collective.channel.members) > 1:
        return False
    if step.label.name not in ("all_reduce", "reduce", "broadcast"):
        return False
    pairs = list(zip(step.operands, step.outs, strict=True))
    alike = all(x.layout and out.layout and x.layout.dtype == out.layout.dtype for x, out in pairs)
    moved = [out for x, out in pairs if x != out]
    return alike and not any(out.overlaps(x) for out in moved for x in step.operands)


def _copy(step: GraphStep) -> CopyStep:
    return CopyStep(
        label=step.label, site=step.site, stream=step.stream, operands=step.operands, outs=step.outs
    )
