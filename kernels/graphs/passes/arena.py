"""Plan the temporaries into one allocation, where those whose lives don't overlap share bytes."""

from collections.abc import Callable, Sequence

from millstream.base.units import size_text
from millstream.kernels.graphs.core import Base, house, survey
from millstream.kernels.graphs.program import LaneName, Program, Segment

_ALIGNMENT = 64  # A cache line, so that two lanes never write to the same one.
_DEVICE_ALIGNMENT = 256


def plan(program: Program) -> str:
    apart = program.returned | program.lent
    # The pool wipes the padding of a structured dtype, which an arena would leave as it was.
    bases = [
        base
        for base in survey(program.steps)
        if base.kind == "temporary" and not base.has_records and base not in apart
    ]
    if not bases:
        return "no temporaries"
    alignment = _ALIGNMENT if program.on_host else _DEVICE_ALIGNMENT
    may_follow = _ordered_by_waits(program, program.segments) if program.segments else None
    total, sizes = map(size_text, house(bases, alignment, may_follow))
    return f"{total} for temporaries that would take {sizes} apart, {len(bases)} in all"


def _ordered_by_waits(
    program: Program, segments: Sequence[Segment]
) -> Callable[[Base, Base], bool]:
    """Whether the waits have a base begin after another has ended, as the list of steps does."""
    segment_of = {step: each for each in segments for step in each.steps}
    firsts: dict[Base, dict[LaneName, Segment]] = {}
    lasts: dict[Base, dict[LaneName, int]] = {}
    for position, step in enumerate(program.steps):
        segment = segment_of[step]
        for base in (*step.sources, *step.targets):
            firsts.setdefault(base, {}).setdefault(segment.lane, segment)
            lasts.setdefault(base, {})[segment.lane] = position

    return lambda base, earlier: all(
        lane == first.lane or last <= first.clock.get(lane, -1)
        for lane, last in lasts[earlier].items()
        for first in firsts[base].values()
    )
