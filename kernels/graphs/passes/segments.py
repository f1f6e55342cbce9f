"""Cut the lanes into segments, joined by the fewest waits."""

import math

from millstream.kernels.graphs.core import GraphStep
from millstream.kernels.graphs.passes.branches import cost
from millstream.kernels.graphs.passes.order import predecessors
from millstream.kernels.graphs.program import (
    CollectiveStep,
    LaneName,
    Program,
    Segment,
    counted,
)

Clock = dict[LaneName, int]

_MOMENT = 50  # In microseconds: about what one more segment costs.


def cut(program: Program) -> str:
    steps = program.steps
    if not program.communicates and len({step.lane for step in steps}) <= 1:
        return "none"
    # Steps that were recorded on different streams must not queue behind each other's collectives.
    lanes = [step.lane or ("branch", step.stream, 0) for step in steps]
    before = predecessors(program)
    if not program.interleaved:
        _gather(steps, lanes, before)
    waits, clocks = _waits(lanes, before)
    awaited = {other for each in waits for other in each}

    program.segments = []
    segment_of: list[Segment] = []
    growing: dict[LaneName, Segment] = {}
    for position, (step, lane) in enumerate(zip(steps, lanes, strict=True)):
        alone = isinstance(step, CollectiveStep)
        if alone or waits[position] or lane not in growing:
            after = [segment_of[other] for other in waits[position]]
            growing[lane] = Segment([], lane, after, clocks[position])
            program.segments.append(growing[lane])
        growing[lane].steps.append(step)
        segment_of.append(growing[lane])
        if alone or position in awaited:
            del growing[lane]
    count = counted(sum(map(len, waits)), "wait")
    return f"{count} among {counted(len(program.segments), 'segment')}"


def _gather(steps: list[GraphStep], lanes: list[LaneName], before: list[set[int]]) -> None:
    """Have a step that waits also wait for what its lane will need a moment later."""
    waiting: dict[LaneName, tuple[int, float]] = {}  # The step, and the lane's time since.
    for position, (step, lane) in enumerate(zip(steps, lanes, strict=True)):
        foreign = {other for other in before[position] if lanes[other] != lane}
        first, since = waiting.get(lane, (0, math.inf))
        if foreign and since < _MOMENT and max(foreign) < first:
            before[first] |= foreign
        elif foreign:
            first, since = position, 0
        waiting[lane] = first, math.inf if isinstance(step, CollectiveStep) else since + cost(step)


def _waits(lanes: list[LaneName], before: list[set[int]]) -> tuple[list[list[int]], list[Clock]]:
    """What each step waits for on other lanes, leaving out all that another wait implies."""
    waits: list[list[int]] = []
    clocks: list[Clock] = []
    latest: dict[LaneName, Clock] = {}
    for position, lane in enumerate(lanes):
        clock = {**latest.get(lane, {}), lane: position}
        waits.append([])
        for other in sorted(before[position], reverse=True):
            if clock.get(lanes[other], -1) < other:
                waits[-1].append(other)
                for each, reached in clocks[other].items():
                    clock[each] = max(clock.get(each, -1), reached)
        clocks.append(clock)
        latest[lane] = clock
    return waits, clocks
