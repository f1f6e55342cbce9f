"""Fuse small all-reduces into buckets.

Every rank must make the same buckets, with no word between them. So only what they have to agree on
anyway counts: the order of the collectives, their sizes, and which of them needs another's result.
"""

from collections.abc import Hashable

from millstream.kernels.graphs.passes.order import by_round
from millstream.kernels.graphs.program import Collective, Program, Step, counted, total_label

BUCKET_BYTES = 1 << 20
"""Beyond this the transfer outweighs the meeting, and starting early matters more."""


def fill(program: Program) -> str:
    if not program.communicates:
        return "no all-reduces"
    rounds = by_round(program)
    buckets: list[list[Collective]] = []
    open_key, room = None, 0
    for number, step in rounds:
        if isinstance(step, Collective):
            key, nbytes = _key(step, number), _nbytes(step)
            if key is None or key != open_key or nbytes > room:
                buckets.append([])
                open_key, room = key, BUCKET_BYTES
            buckets[-1].append(step)
            room -= nbytes

    fused = [bucket for bucket in buckets if len(bucket) > 1]
    absorbed: set[Step] = {step for bucket in fused for step in bucket[:-1]}
    for bucket in fused:
        last = bucket[-1]  # By its turn, all the operands are ready.
        last.operands = [each for step in bucket for each in step.operands]
        last.outs = [out for step in bucket for out in step.outs]
        last.label = total_label("all_reduce", [*last.operands, *last.outs], "collective")
    program.steps = [step for _, step in rounds if step not in absorbed]
    if not fused:
        return "no two all-reduces can share a call"
    return f"fused {sum(map(len, fused))} all-reduces into {counted(len(fused), 'bucket')}"


def _key(step: Collective, number: int) -> Hashable:
    """Equal for those that may share a call. None if this one can't."""
    if step.label.name != "all_reduce" or any(v.layout is None for v in (*step.reads, *step.outs)):
        return None
    return step.collective, step.keywords.get("op", "sum"), step.stream, number


def _nbytes(step: Collective) -> int:
    return sum(view.layout.nbytes for view in step.reads if view.layout is not None)
