"""Fuse small all-reduces into buckets.

Every rank must make the same buckets, with no word between them. So nothing counts but the order of
the collectives, their sizes, and whether an all-reduce needs the result of one in its own bucket.
"""

from collections.abc import Hashable

from millstream.kernels.graphs.core import Base, GraphStep, View
from millstream.kernels.graphs.passes.order import by_effects
from millstream.kernels.graphs.program import (
    CollectiveStep,
    Program,
    counted,
    total_label,
)

BUCKET_BYTES = 1 << 20
"""Beyond this the transfer outweighs the meeting, and starting early matters more."""

_MOST_MEMBERS = 128


class _Tainted:
    """Some steps, and the bytes that they use. It is exact, since all the ranks must agree."""

    def __init__(self) -> None:
        self.positions: set[int] = set()
        self._read: dict[Base, dict[View, None]] = {}
        self._written: dict[Base, dict[View, None]] = {}

    def add(self, position: int, step: GraphStep) -> None:
        self.positions.add(position)
        for views, known in ((step.reads, self._read), (step.writes, self._written)):
            for view in views:
                known.setdefault(view.base, {})[view] = None

    def shares_bytes(self, step: GraphStep) -> bool:
        """Whether the step conflicts with one of them. The likeliest are tried first."""
        pairs = [(view, self._written) for view in (*step.reads, *step.writes)]
        pairs += [(view, self._read) for view in step.writes]
        uses = [
            (view, known[base])
            for view, known in pairs
            for base in (view.base, *view.base.aliases)
            if base in known
        ]
        if any(view in others or _meets_root(view, others) for view, others in uses):
            return True
        return any(view.overlaps(other) for view, others in uses for other in reversed(others))


def _meets_root(view: View, others: dict[View, None]) -> bool:
    return view.base.root in others and view.overlaps(view.base.root)


def fill(program: Program) -> str:
    if not program.communicates:
        return "no all-reduces"
    steps, interleaved = program.steps, program.interleaved
    buckets: list[list[CollectiveStep]] = []
    order: list[GraphStep] = []
    deferred: list[GraphStep] = []  # They need the open bucket, and so come after all of it.
    tainted = _Tainted()  # Those, and the bucket's members.
    for position, (step, ordered) in enumerate(zip(steps, by_effects(steps), strict=True)):
        if isinstance(step, CollectiveStep):
            if not (buckets and _fits(buckets[-1], step)) or tainted.shares_bytes(step):
                order += deferred
                buckets.append([])
                deferred, tainted = [], _Tainted()
            buckets[-1].append(step)
            order.append(step)
        elif (
            ordered & tainted.positions or (interleaved and deferred) or tainted.shares_bytes(step)
        ):
            deferred.append(step)
        else:
            order.append(step)
            continue
        tainted.add(position, step)

    fused = [bucket for bucket in buckets if len(bucket) > 1]
    if not fused:
        return "no two all-reduces can share a call"
    for bucket in fused:
        last = bucket[-1]  # By its turn, all the operands are ready.
        last.operands = tuple(each for step in bucket for each in step.operands)
        last.outs = tuple(out for step in bucket for out in step.outs)
        last.label = total_label("all_reduce", [*last.operands, *last.outs], "collective")
    absorbed: set[GraphStep] = {step for bucket in fused for step in bucket[:-1]}
    program.steps = [step for step in (*order, *deferred) if step not in absorbed]
    return f"fused {sum(map(len, fused))} all-reduces into {counted(len(fused), 'bucket')}"


def _fits(bucket: list[CollectiveStep], step: CollectiveStep) -> bool:
    key = _key(step)
    room = sum(map(_nbytes, (*bucket, step))) <= BUCKET_BYTES
    return key is not None and key == _key(bucket[0]) and room and len(bucket) < _MOST_MEMBERS


def _key(step: CollectiveStep) -> Hashable:
    """Equal for those that may share a call. None if this one can't."""
    if step.label.name != "all_reduce" or any(v.layout is None for v in (*step.reads, *step.outs)):
        return None
    return step.collective, step.keywords.get("op", "sum"), step.stream


def _nbytes(step: CollectiveStep) -> int:
    return sum(view.layout.nbytes for view in step.reads if view.layout is not None)
