"""Upload, once, the arrays that every replay would otherwise upload again."""

from millstream.kernels.graphs.core import GraphStep, survey
from millstream.kernels.graphs.program import Anchor, Program, UploadStep, counted
from millstream.memory.layout import layout_like


def fold(program: Program) -> str:
    if not program.on_host:
        return "only for arrays on the host"
    if not program.has(UploadStep):
        return "no uploads"
    survey(program.steps)
    # A step that is launched anew in each replay needs a buffer.
    pinned = program.returned | {v.base for step in program.steps if step.late for v in step.reads}
    steps: list[GraphStep] = []
    for step in program.steps:
        if isinstance(step, UploadStep) and _fills(step):
            base = step.outs[0].base
            if base.writers == 1 and base not in pinned:
                base.kind, base.anchor = "constant", Anchor(step.values.ravel("K"), 0)
                continue
        steps.append(step)
    uploads, program.steps = len(program.steps) - len(steps), steps
    return f"folded {counted(uploads, 'upload')}"


def _fills(step: UploadStep) -> bool:
    out = step.outs[0]
    exact = out.layout is layout_like(step.values)
    return out.base.kind == "temporary" and out == out.base.root and exact
