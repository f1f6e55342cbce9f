"""What `graph.explain` prints."""

import textwrap
from collections.abc import Mapping

from millstream.base.sites import where
from millstream.kernels.graphs.program import Program, Segment, counted, lane_title

_MOST_STEPS = 60


def recorded(program: Program, why: str, obstacle: str) -> dict[str, str]:
    """What recording itself has done, before any pass, and why it was done again if it was."""
    views = {view for step in program.steps for view in (*step.reads, *step.writes)}
    views.update(program.results)
    folded = [view for view in views if view.layout is not None and view != view.base.root]
    captured = sum(base.kind == "captured" for base in program.bases())
    return {
        **({"again": f"recorded again, because {why}"} if why else {}),
        **({"once": f"for this call alone, because {obstacle}"} if obstacle else {}),
        "record": f"{counted(len(program.steps), 'step')}, {counted(captured, 'captured buffer')}",
        "views": f"folded into {counted(len(folded), 'fixed layout')}",
    }


def describe(name: str, program: Program, reports: Mapping[str, str]) -> str:
    arguments = ", ".join(str(base.layout or "dynamic") for base in program.arguments)
    lines = [f"graph {name}({arguments})"]
    lines += [f"  {title:<10} {report}" for title, report in reports.items()]
    lines.append("replay")
    segments = program.segments or [Segment(program.steps)]
    lanes = {step: each.lane for each in segments for step in each.steps}
    for step in program.steps[:_MOST_STEPS]:
        lane = f"{lane_title(lanes[step]):<9}" if program.segments else ""
        shapes = textwrap.shorten(", ".join(map(str, step.label.shapes)), 72, placeholder=" ...")
        lines.append(f"  {lane}{step.label.name}({shapes})  {where(step.site)}")
    if len(program.steps) > _MOST_STEPS:
        lines.append(f"  ... and {counted(len(program.steps) - _MOST_STEPS, 'more step')}")
    return "\n".join(lines)
