"""Drop the steps whose results nothing needs."""

from millstream.kernels.graphs.program import GraphStep, Program, listed


def drop(program: Program) -> str:
    live = program.returned
    kept: list[GraphStep] = []
    dropped: list[GraphStep] = []
    for step in reversed(program.steps):
        needed = any(view.base.external or view.base in live for view in step.writes)
        if needed or step.effects or step.written:
            live -= {view.base for view in step.writes if view.whole}
            live |= {view.base for view in step.reads}
            kept.append(step)
        else:
            dropped.append(step)
    program.steps = kept[::-1]
    return f"dropped {listed(dropped[::-1])}" if dropped else "every step is needed"
