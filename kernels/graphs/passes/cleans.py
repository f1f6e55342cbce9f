"""Insert the atomic cleans that accumulating kernels need, and merge neighbouring ones."""

from millstream.kernels.graphs.program import (
    Base,
    CleanStep,
    DynamicStep,
    GraphStep,
    KernelStep,
    Program,
    View,
    counted,
    total_label,
)
from millstream.kernels.graphs.replay.accesses import Cover
from millstream.kernels.plans.adapters import Staging


def insert(program: Program) -> str:
    """Also reports on the selection of kernels, which recording has made."""
    steps: list[GraphStep] = []
    for step in program.steps:
        if isinstance(step, KernelStep) and step.cleans:
            label = total_label("atomic_clean", step.cleans)
            steps.append(
                CleanStep(label=label, site=step.site, stream=step.stream, outs=step.cleans)
            )
            step.cleans = ()
        steps.append(step)
    inserted, program.steps = len(steps) - len(program.steps), steps

    calls = [step.binding.call for step in steps if isinstance(step, KernelStep)]
    staged = [each for each in calls if isinstance(each, Staging)]
    casts = sum(len(each.staged_operands) + len(each.staged_outputs) for each in staged)
    late = sum(isinstance(step, DynamicStep) for step in steps)
    return (
        f"planned {counted(len(calls), 'kernel')}, with {counted(casts, 'cast')} and "
        f"{counted(inserted, 'atomic clean')}" + (f"; {late} of dynamic shape" if late else "")
    )


def merge(program: Program) -> str:
    """Cleans are neighbours if only accumulating kernels, on other bytes, stand between them."""
    steps: list[GraphStep] = []
    first: CleanStep | None = None
    between: list[View] = []
    interleaved = program.interleaved
    for step in program.steps:
        if first is not None and (interleaved or first.stream != step.stream):
            first = None
        if isinstance(step, CleanStep) and not step.late:
            if first and not any(out.overlaps(view) for out in step.outs for view in between):
                first.outs = [*first.outs, *step.outs]
                continue
            first, between = step, []
        elif isinstance(step, KernelStep) and step.kernel.accumulates:
            between += (*step.reads, *step.writes)
        else:
            first = None
        steps.append(step)
    merged, program.steps = len(program.steps) - len(steps), steps
    for step in steps:
        if isinstance(step, CleanStep) and len(step.outs) > 1 and not step.late:
            _join_adjacent(step)
    return f"merged {counted(merged, 'atomic clean')}" if merged else "no two are neighbours"


def _join_adjacent(clean: CleanStep) -> None:
    clean.label = total_label("atomic_clean", clean.outs)
    covers: dict[Base, Cover] = {}
    for out in clean.outs:
        covers.setdefault(out.base, Cover(out.base)).add(out)
    clean.outs = [view for cover in covers.values() for view in cover.views()]
