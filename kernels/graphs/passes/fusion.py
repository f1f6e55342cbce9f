"""Fuse chains of large elementwise steps, to be run in cache-sized blocks across the workers."""

from collections import Counter
from typing import TypeGuard

import numpy as np

from millstream.kernels.graphs.program import (
    Base,
    FusedStep,
    GraphStep,
    KernelStep,
    Program,
    View,
    listed,
)
from millstream.kernels.loops import tiles
from millstream.memory.layout import layout_of
from millstream.memory.spec import ALIGNMENT, round_up
from millstream.tracing.record.records import Label

BLOCK_BYTES = 512 << 10
"""Of the widest operand. Less is hardly faster on one thread, and makes two queue for the GIL."""

_LONGEST = 64


def fuse(program: Program) -> str:
    uses = Counter(view.base for step in program.steps for view in (*step.reads, *step.writes))
    uses.update(program.returned | program.lent)  # So that none of these is private to a chain.
    steps: list[GraphStep] = []
    chain: list[KernelStep] = []
    longest = 1 if program.interleaved else _LONGEST

    def close() -> None:
        outgrows = len(chain) > 1 and _size(chain[0]) * _widest(chain) > BLOCK_BYTES
        worthwhile = outgrows or (chain and _threads(chain, program) > 1)
        steps.extend([_fused(list(chain), uses, program)] if worthwhile else chain)
        chain.clear()

    for step in program.steps:
        if _is_fusable(step):
            if chain and not (len(chain) < longest and _extends(chain, step)):
                close()
            chain.append(step)
        else:
            # A step that has nothing to do with the chain goes before it, and so doesn't cut it.
            if any(_must_follow(step, each) for each in chain):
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
    large = _size(step) * _widest([step]) > BLOCK_BYTES // 2 and _size(step) > 1
    return large and not _conflict(step, step, unless_same=True)


def _must_follow(step: GraphStep, earlier: GraphStep) -> bool:
    in_order = step.stream != earlier.stream or (step.effects and earlier.effects)
    return in_order or _conflict(step, earlier)


def _extends(chain: list[KernelStep], step: KernelStep) -> bool:
    alike = _shape(step) == _shape(chain[0]) and step.stream == chain[0].stream
    apart = not any(_conflict(step, each, unless_same=True) for each in chain)
    return alike and apart


def _conflict(first: GraphStep, second: GraphStep, *, unless_same: bool = False) -> bool:
    """The very same elements are no obstacle to blocks: each is used within its own block."""
    return any(
        written.overlaps(view) and not (unless_same and written == view)
        for one, other in ((first, second), (second, first))
        for written in one.writes
        for view in (*other.reads, *other.writes)
    )


def _shape(step: KernelStep) -> tuple[int, ...]:
    return step.binding.outputs[0].shape


def _size(step: KernelStep) -> int:
    return step.binding.outputs[0].size


def _widest(chain: list[KernelStep]) -> int:
    views = [view for step in chain for view in (*step.reads, *step.outs)]
    return max(view.layout.dtype.itemsize for view in views if view.layout is not None)


def _threads(chain: list[KernelStep], program: Program) -> int:
    effort = sum(tiles.effort(step.label) for step in chain)
    return program.threads if effort >= tiles.SHARED_BYTES else 1


def _fused(chain: list[KernelStep], uses: Counter[Base], program: Program) -> FusedStep:
    for step in chain:
        uses.subtract(view.base for view in step.scratch)
        step.scratch = ()
    views: list[View] = [view for step in chain for view in (*step.reads, *step.outs)]
    outs = {step.outs[0] for step in chain}
    counts = Counter(views)
    threads = _threads(chain, program)
    block = max(1, min(BLOCK_BYTES // _widest(chain), -(-_size(chain[0]) // (2 * threads))))
    private: dict[Base, int] = {}
    row = 0
    for view, count in counts.items():
        if view in outs and view.base.kind == "temporary" and count == uses[view.base]:
            assert view.layout is not None
            private[view.base] = row
            row += round_up(block * view.layout.dtype.itemsize, ALIGNMENT)
    if len(private) == len({view.base for view in views}):
        private.clear()  # Work that nothing needs, which is still to be cut along something.
    layouts = [view.layout for view in counts if view.layout and view.base not in private]
    name = "+".join(step.label.name for step in chain)
    return FusedStep(
        label=Label(name, "kernel", layouts, sum(each.nbytes for each in layouts), "fused"),
        site=chain[0].site,
        stream=chain[0].stream,
        effects=any(step.effects for step in chain),
        waits=any(step.waits for step in chain),
        members=chain,
        block=block,
        threads=threads,
        private=private,
        scratch=Base("temporary", layout_of((threads * row,), np.dtype("uint8"))).root,
    )
