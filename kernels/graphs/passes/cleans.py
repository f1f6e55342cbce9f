"""Insert the atomic cleans that accumulating kernels need, and merge neighbouring ones."""

import numpy as np

from millstream.kernels.graphs.core import GraphStep, KernelStep, View
from millstream.kernels.graphs.program import (
    CleanStep,
    Program,
    counted,
    total_label,
)
from millstream.memory.layout import layout_of


def insert(program: Program) -> str:
    steps: list[GraphStep] = []
    for step in program.steps:
        if type(step) is KernelStep and step.cleans:
            label = total_label("atomic_clean", step.cleans)
            steps.append(
                CleanStep(label=label, site=step.site, stream=step.stream, outs=step.cleans)
            )
            step.cleans = ()
        steps.append(step)
    inserted, program.steps = len(steps) - len(program.steps), steps
    return f"inserted {counted(inserted, 'atomic clean')}"


def merge(program: Program) -> str:
    """Cleans are neighbours if only accumulating kernels, on other bytes, stand between them."""
    if not program.has(CleanStep):
        return "none"
    steps: list[GraphStep] = []
    first: CleanStep | None = None
    between: list[View] = []
    interleaved = program.interleaved
    for step in program.steps:
        if first is not None and (interleaved or first.stream != step.stream):
            first = None
        if isinstance(step, CleanStep) and not step.late:
            if first and not any(out.overlaps(view) for out in step.outs for view in between):
                first.outs += step.outs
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
    outs: list[View] = []
    numbers = {out.base: position for position, out in enumerate(clean.outs)}
    for out in sorted(clean.outs, key=lambda each: (numbers[each.base], each.offset)):
        last = outs[-1] if outs else None
        if last and last.base is out.base and _end(last) == out.offset and (end := _end(out)):
            outs[-1] = View(
                out.base, layout_of((end - last.offset,), np.dtype("uint8")), last.offset
            )
        else:
            outs.append(out)
    clean.outs = tuple(outs)


def _end(view: View) -> int | None:
    """If it has no gaps."""
    return view.offset + view.layout.nbytes if view.layout and view.layout.contiguous else None
