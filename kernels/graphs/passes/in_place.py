"""Let an elementwise step overwrite an operand that nothing else will read.

A matmul's bias and activation so work on the product where it lies, while it is still in cache.
"""

from millstream.kernels.graphs.program import Base, GraphStep, KernelStep, Program, View, counted
from millstream.kernels.ops.copies import assign

LEAST_BYTES = 4 << 10
"""Below this, NumPy's check of the overlap costs more than the cache gives."""


def overwrite(program: Program) -> str:
    users: dict[Base, list[GraphStep]] = {}
    for step in program.steps:
        for view in (*step.reads, *step.writes):
            users.setdefault(view.base, []).append(step)
    lent = program.lent
    apart = program.returned | lent
    merged: dict[Base, Base] = {}
    copies: set[GraphStep] = set()
    for step in program.steps:
        if not (isinstance(step, KernelStep) and step.binding.by_block):
            continue
        out = step.outs[0]
        if (
            not _is_temporary(out)
            or users[out.base][0] is not step
            or out in step.reads
            or out.base in lent
        ):
            continue
        for view in step.reads:
            others = users[view.base]
            if (
                _is_temporary(view)
                and view.layout is out.layout
                and view.base not in apart
                and others[-1] is step
                and all(other.stream == step.stream for other in others)
                and all(each == view for each in step.reads if each.base is view.base)
            ):
                merged[out.base] = merged.get(view.base, view.base)
                if step.binding.by_block is assign:
                    copies.add(step)
                break
    program.steps = [step for step in program.steps if step not in copies]
    program.rewrite(lambda view: view._replace(base=merged.get(view.base, view.base)))
    return f"{counted(len(merged), 'result')} written over an operand" if merged else "none"


def _is_temporary(view: View) -> bool:
    large = view.layout is not None and view.layout.nbytes >= LEAST_BYTES
    return large and view.base.kind == "temporary" and view == view.base.root
