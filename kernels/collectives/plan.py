"""What follows from a collective's layouts and keywords, before any of its values is known."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from millstream.base.sites import Site
from millstream.kernels.collectives.calls import BARRIER, Call, is_small, result_dtype
from millstream.kernels.collectives.request import CollectiveRequest, Role, check_room
from millstream.memory.allocator import Allocator
from millstream.memory.buffer import Buffer
from millstream.memory.core import DynamicOutput, Pending, Placed
from millstream.memory.layout import Layout, layout_of
from millstream.memory.outline import Outline
from millstream.memory.spec import DType
from millstream.streams.copies.transfers import CHEAP_BYTES
from millstream.streams.core import BaseStream
from millstream.streams.engine.work import Placement
from millstream.tracing.record.records import Label


class CollectivePlan:
    """All about a call that follows from its layouts and keywords. It never changes."""

    def __init__(self, request: CollectiveRequest, roles: Sequence[Role]) -> None:
        self.roles = roles  # Only `send_recv` has two: a send, and a recv.
        self.sends, self.receives = roles[0].sends, roles[-1].receives
        self.calls = calls = describe_early(request, roles)
        self.count, self.several = request.count, request.several
        self.aliased = request.aliased(roles[0].kind)

        known = [buffer.layout for buffer in request.operands if buffer.layout]
        if request.outs is not None and self.receives:
            known += [buffer.layout for buffer in request.outs if buffer.layout]
        elif calls is not None:
            known += calls[-1].outs or ()
        self.label = Label(request.name, "collective", known, sum(each.nbytes for each in known))

        # Posting is quick, unless the operands must first be copied.
        on_host, role = request.stream.context.allocator.on_host, roles[-1]
        plain = not self.aliased and all(layout.contiguous for layout in known)
        light = on_host and calls is not None and (plain or self.label.nbytes <= CHEAP_BYTES)
        self.placement = Placement.LOOP if light else Placement.WORKER
        small = on_host and calls is not None and is_small(calls[0], role.size)
        self.prompt = role.kind is BARRIER or (role.kind.reduces and small)
        """Whether it ends as soon as all have joined, on any transport."""

    def allocate(
        self, stream: BaseStream, site: Site, operands: list[Buffer], late: list[DynamicOutput]
    ) -> list[Buffer]:
        """The outputs of a call without `out=`. Those of unknown shape are added to `late`."""
        role, pool = self.roles[-1], stream.context.pool
        if not (role.receives or role.kind.to_root):
            return []
        layouts: Sequence[Layout] | None = self.calls[-1].outs if self.calls else None
        if layouts is None:
            dtypes: list[DType | None] = [None] * self.count
            if role.sends:
                dtypes = [foresee_dtype(each, role.op) for each in operands]
            if role.receives:
                late += [DynamicOutput(stream.context, Outline(dtype)) for dtype in dtypes]
                return [Buffer.of_output(output) for output in late]
            # Empty, yet written by the task, so that any rank can await it and learn of a failure.
            layouts = [layout_of((0,), np.dtype(dtype)) for dtype in dtypes]
        lane = stream.reuse_strand
        return [Buffer.over(pool.allocate(layout, lane, site)) for layout in layouts]

    def resolve(
        self, allocator: Allocator, operands: list[Any], outs: list[Any], counts: object
    ) -> tuple[list[Call], list[Any], list[Any]]:
        """The calls, operands and outputs, now that all shapes and counts are known."""
        operands = [place.resolve() for place in operands]
        late = bool(outs) and type(outs[0]) is DynamicOutput
        places = [] if late else [place.resolve() for place in outs]
        if isinstance(counts, Placed | Pending):
            counts = allocator.to_host(counts.resolve().array).tolist()
        room = [place.layout for place in places] or None
        calls = _describe(self.roles, [place.layout for place in operands], counts, room)
        outs = outs if late else [place.array for place in places]
        return calls, [place.array for place in operands], outs


def describe_early(request: CollectiveRequest, roles: Sequence[Role]) -> list[Call] | None:
    """Each role's call, or None if that must wait until the task is ready."""
    inputs = [buffer.layout for buffer in request.operands if buffer.layout]
    outs = request.like
    if request.outs is not None and roles[-1].receives:
        outs = [buffer.layout for buffer in request.outs if buffer.layout]
        if len(outs) < len(request.outs):
            return None
    if len(inputs) < len(request.operands) or isinstance(request.counts, Buffer):
        return None
    calls = _describe(roles, inputs, request.counts, outs)
    if request.like is not None and calls[-1].outs is not None:
        check_room(request.name, tuple(request.like), calls[-1].outs)
    return calls


def _describe(
    roles: Sequence[Role], inputs: Sequence[Layout], counts: object, outs: Sequence[Layout] | None
) -> list[Call]:
    return [role.describe(inputs if role.sends else (), counts, outs) for role in roles]


def foresee_dtype(operand: Buffer, op: str | None) -> DType | None:
    # Not `operand.dtype`, which would make a dynamic shape known if its producer is over.
    dtype = operand.outline().dtype
    return None if dtype is None else result_dtype(dtype, op)
