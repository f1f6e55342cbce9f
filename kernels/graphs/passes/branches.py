"""Put communication, and independent branches that are worth a hand-over, on lanes of their own."""

import math

from millstream.kernels.graphs.core import GraphStep, KernelStep
from millstream.kernels.graphs.passes.order import by_effects, conflicts, predecessors
from millstream.kernels.graphs.program import (
    CollectiveStep,
    DynamicStep,
    FusedStep,
    LaneName,
    Program,
    counted,
)

WORTHWHILE = 400.0
"""The least time, in microseconds, that a branch must save: a few times what its waits cost."""

_LEAST_SHARE = 1 / 50  # Of that, for the average step.
_MOST_BRANCHES = 4
_BYTES_PER_MICROSECOND = 40_000
_PRODUCTS_PER_MICROSECOND = 50_000


def assign(program: Program) -> str:
    communicates = program.communicates
    if communicates:
        program.steps = _by_round(program)
        for step in program.steps:
            step.lane = ("comm" if isinstance(step, CollectiveStep) else "branch", step.stream, 0)
    # An asynchronous device would have to stop for the host, which costs more than it gains.
    if not program.asynchronous and _may_gain(program.steps):
        costs = [cost(step) if _leaves_cores(step) else 0 for step in program.steps]
        if sum(costs) >= 2 * WORTHWHILE:
            _spread(program, costs, by_stream=communicates)
    lanes = {step.lane for step in program.steps}
    talking = sum(lane is not None and lane[0] == "comm" for lane in lanes)
    if len(lanes) <= 1:
        return "one stream is enough"
    also = f", and {talking} of communication" if talking else ""
    return f"{counted(len(lanes) - talking, 'stream')} of compute{also}"


def _may_gain(steps: list[GraphStep]) -> bool:
    """Small steps would spend longer on waits than branches could save them."""
    least = _LEAST_SHARE * WORTHWHILE * _BYTES_PER_MICROSECOND * len(steps)
    return sum([step.nbytes for step in steps]) >= least or any(step.effects for step in steps)


def _by_round(program: Program) -> list[GraphStep]:
    """The steps with all that needs no collective's result first, then all that needs one, and on.

    Collectives stay in their order.
    """
    steps, interleaved = program.steps, program.interleaved
    data = conflicts(program)
    talks = [isinstance(step, CollectiveStep) for step in steps]
    rounds: list[int] = []
    latest = 0  # The round of the last step that must keep its order.
    for position, ordered in enumerate(by_effects(steps)):
        number = latest if talks[position] or interleaved else 0
        for other in data[position] | ordered:
            waits = talks[other] and (other in data[position] or not talks[position])
            number = max(number, rounds[other] + waits)
        rounds.append(number)
        latest = number if talks[position] or interleaved else latest
    return [steps[position] for position in sorted(range(len(steps)), key=rounds.__getitem__)]


def _spread(program: Program, costs: list[float], *, by_stream: bool) -> None:
    """A step follows its latest predecessor, unless that lane is busy and its branch is long."""
    steps, before = program.steps, predecessors(program)
    weights = list(costs)  # With the longest run of steps that wait for nothing else.
    for position in reversed(range(len(steps))):
        if len(before[position]) == 1:
            (only,) = before[position]
            weights[only] = max(weights[only], costs[only] + weights[position])

    ends: list[float] = []
    free: dict[LaneName, float] = {}
    for position, step in enumerate(steps):
        ready = max((ends[other] for other in before[position]), default=0.0)
        if isinstance(step, CollectiveStep):
            ends.append(ready)
            continue
        lanes = [("branch", step.stream * by_stream, number) for number in range(_MOST_BRANCHES)]
        near = [other for other in before[position] if steps[other].lane in lanes]
        lane = steps[max(near, key=ends.__getitem__)].lane if near else lanes[0]
        assert lane is not None
        idlest = min(lanes, key=lambda each: max(ready, free.get(each, 0)))
        sooner = free.get(lane, 0) - max(ready, free.get(idlest, 0))
        if min(sooner, weights[position]) >= WORTHWHILE:
            lane = idlest
        step.lane = lane
        free[lane] = max(ready, free.get(lane, 0)) + costs[position]
        ends.append(free[lane])


def _leaves_cores(step: GraphStep) -> bool:
    """Whether it computes on one core, so that another step could use the others."""
    return not (
        isinstance(step, CollectiveStep) or (isinstance(step, FusedStep) and step.threads > 1)
    )


def cost(step: GraphStep) -> float:
    """A guess at its time on one core, in microseconds."""
    members = step.members if isinstance(step, FusedStep) else [step]
    divisible = [e.binding for e in members if isinstance(e, KernelStep) and e.binding.by_block]
    if divisible:
        return sum(each.nbytes * each.weight for each in divisible) / _BYTES_PER_MICROSECOND
    moving = step.nbytes / _BYTES_PER_MICROSECOND
    if isinstance(step, KernelStep | DynamicStep) and not step.kernel.inline:
        return moving + WORTHWHILE  # A user's kernel may take any time.
    if isinstance(step, KernelStep) and step.kernel.name == "matmul":
        inner: int = step.operands[0].layout.shape[-1]
        return moving + math.prod(step.binding.outputs[0].shape) * inner / _PRODUCTS_PER_MICROSECOND
    return moving
