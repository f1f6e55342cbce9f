"""What `graph.explain` prints."""

import textwrap
from collections.abc import Mapping

from millstream.base.sites import where
from millstream.kernels.graphs.core import Tape
from millstream.kernels.graphs.program import Program, Segment, counted, lane_title

_MOST_STEPS = 60


def recorded(tape: Tape, why: str, obstacle: str) -> dict[str, str]:
    """What recording itself has done, before any pass, and why it was done again if it was."""
    steps, captured = counted(len(tape.steps), "step"), len(tape.captured)
    return {
        **({"again": f"recorded again, because {why}"} if why else {}),
        **({"once": f"for this call alone, because {obstacle}"} if obstacle else {}),
        "record": f"{steps}, {counted(captured, 'captured buffer')}",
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
