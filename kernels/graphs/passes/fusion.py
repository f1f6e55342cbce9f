"""Fuse chains of large elementwise steps, to be run in cache-sized blocks across the workers."""

from collections import Counter
from typing import TypeGuard

from millstream.kernels.graphs.core import Base, GraphStep, KernelStep, survey
from millstream.kernels.graphs.program import (
    FusedStep,
    Program,
    listed,
)
from millstream.kernels.loops import tiles
from millstream.tracing.record.records import Label

LEAST_BYTES = 256 << 10
"""Of the widest operand. A chain on less stays in the cache without being cut."""

_LONGEST = 64


def fuse(program: Program) -> str:
    if not any(step.nbytes > LEAST_BYTES for step in program.steps):
        return "no elementwise chain outgrows the cache"
    survey(program.steps)
    apart = program.returned | program.lent
    steps: list[GraphStep] = []
    chain: list[KernelStep] = []
    longest = 1 if program.interleaved else _LONGEST

    def close() -> None:
        worthwhile = len(chain) > 1 or (chain and _threads(chain, program) > 1)
        steps.extend([_fused(list(chain), apart, program)] if worthwhile else chain)
        chain.clear()

    for step in program.steps:
        if step.nbytes > LEAST_BYTES and _is_fusable(step):
            if chain and not (len(chain) < longest and _extends(chain, step)):
                close()
            chain.append(step)
        else:
            # A step that has nothing to do with the chain goes before it, and so doesn't cut it.
            if chain and any(_must_follow(step, each) for each in chain):
                close()
            steps.append(step)
    close()
    program.steps = steps
    chains = [f"({listed(step.members)})" for step in steps if isinstance(step, FusedStep)]
    return f"fused {', '.join(chains)}" if chains else "no elementwise chain outgrows the cache"


def _is_fusable(step: GraphStep) -> TypeGuard[KernelStep]:
    if not (isinstance(step, KernelStep) and step.binding.by_block) or step.shares or step.gates:
        return False
    layouts = [view.layout for view in (*step.reads, *step.outs) if view.layout is not None]
    if any(each.dtype.kind == "c" and not each.contiguous for each in layouts):
        return False  # NumPy's last bits then depend on how it is cut.
    large = _size(step) * _widest([step]) > LEAST_BYTES and _size(step) > 1
    return large and not step.conflicts(step, unless_same=True)


def _must_follow(step: GraphStep, earlier: GraphStep) -> bool:
    in_order = step.stream != earlier.stream or (step.effects and earlier.effects)
    return in_order or step.conflicts(earlier)


def _extends(chain: list[KernelStep], step: KernelStep) -> bool:
    """The very same elements are no obstacle to tiles: each is used within its own tile."""
    alike = _shape(step) == _shape(chain[0]) and step.stream == chain[0].stream
    apart = not any(step.conflicts(each, unless_same=True) for each in chain)
    return alike and apart


def _shape(step: KernelStep) -> tuple[int, ...]:
    return step.binding.outputs[0].shape


def _size(step: KernelStep) -> int:
    return step.binding.outputs[0].size


def _widest(chain: list[KernelStep]) -> int:
    views = [view for step in chain for view in (*step.reads, *step.outs)]
    return max(view.layout.dtype.itemsize for view in views if view.layout is not None)


def _threads(chain: list[KernelStep], program: Program) -> int:
    effort = sum(step.nbytes * step.binding.weight for step in chain)
    # A chain computes more for each byte that it moves than one op does, and so gains sooner.
    return program.threads if effort * min(len(chain), 2) >= tiles.SHARED_BYTES else 1


def _fused(chain: list[KernelStep], apart: set[Base], program: Program) -> FusedStep:
    counts = Counter(view for step in chain for view in (*step.reads, *step.outs))
    private = {
        out.base
        for (out,) in (step.outs for step in chain)
        if out.base.kind == "temporary" and counts[out] == out.base.uses and out.base not in apart
    }
    if len(private) == len({view.base for view in counts}):
        private.clear()  # Work that nothing needs, which is still to be cut along something.
    layouts = [view.layout for view in counts if view.layout and view.base not in private]
    name = "+".join(step.label.name for step in chain)
    return FusedStep(
        chain,
        _threads(chain, program),
        private,
        label=Label(name, "kernel", layouts, sum(each.nbytes for each in layouts), "fused"),
        site=chain[0].site,
        stream=chain[0].stream,
        effects=any(step.effects for step in chain),
        waits=any(step.waits for step in chain),
    )
