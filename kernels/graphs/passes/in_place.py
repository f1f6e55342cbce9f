"""Let an elementwise step overwrite an operand that nothing else will read.

A matmul's bias and activation so work on the product where it lies, while it is still in cache.
"""

from millstream.kernels.graphs.core import Base, GraphStep, KernelStep, View, survey
from millstream.kernels.graphs.program import (
    Program,
    counted,
)
from millstream.kernels.ops.copies import assign

LEAST_BYTES = 64 << 10
"""Below this, the operand and the result both stay in the cache."""


def overwrite(program: Program) -> str:
    large = [(at, step) for at, step in enumerate(program.steps) if step.nbytes > LEAST_BYTES]
    if not large:
        return "none"
    survey(program.steps)
    lent = program.lent
    apart = program.returned | lent
    merged: dict[Base, Base] = {}
    copies: set[GraphStep] = set()
    for position, step in large:
        if not (isinstance(step, KernelStep) and step.binding.by_block):
            continue
        out, reads = step.outs[0], step.reads
        if not _is_temporary(out) or out.base.first != position or out in reads or out.base in lent:
            continue
        for view in reads:
            base = view.base
            if (
                view.layout is out.layout
                and (base.last, base.stream) == (position, step.stream)
                and _is_temporary(view)
                and base not in apart
                and all(each == view for each in reads if each.base is base)
            ):
                merged[out.base] = merged.get(base, base)
                if step.binding.by_block is assign:
                    copies.add(step)
                break
    program.steps = [step for step in program.steps if step not in copies]
    program.rename(merged)
    return f"{counted(len(merged), 'result')} written over an operand" if merged else "none"


def _is_temporary(view: View) -> bool:
    large = view.layout is not None and view.layout.nbytes >= LEAST_BYTES
    return large and view.base.kind == "temporary" and view == view.base.root
