"""Submitting a collective: take its numbers, find its plan, allocate, and submit."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from millstream.base.errors import MillstreamError
from millstream.base.sites import Site
from millstream.kernels.collectives.membership import Membership
from millstream.kernels.collectives.request import CollectiveRequest, Role
from millstream.kernels.collectives.transport import Channel, Ticket
from millstream.kernels.collectives.work import CollectivePlan, CollectiveWork, foresee_dtype
from millstream.memory.buffer import Buffer
from millstream.memory.elements import Elements
from millstream.memory.layout import Layout, layout_of
from millstream.memory.pending import Outline
from millstream.memory.spec import DType
from millstream.streams.calls.operands import Operands
from millstream.streams.core import BaseStream
from millstream.streams.dynamic_output import DynamicOutput
from millstream.streams.engine.core import Outcome
from millstream.streams.engine.failure import summary
from millstream.streams.engine.loans import Loan
from millstream.streams.task import Task

_MOST_PLANS = 256


class Operation:
    """What a `Participation` needs of one of a communicator's collectives."""

    def __init__(self, membership: Membership, channel: Channel, seat: int) -> None:
        self.membership = membership
        self.channel = channel
        self._seat = seat
        self.plans: dict[Hashable, CollectivePlan] = {}

    def take(self, keywords: dict[str, Any], tickets: list[Ticket]) -> None:
        """Take a call's numbers, before anything else can go wrong."""
        self.membership.take(self.channel, self._seat, tickets)

    def withdraw(self, tickets: list[Ticket], site: Site, error: BaseException) -> None:
        transport = self.membership.transport
        for ticket in tickets:
            if not ticket.used:
                transport.withdraw(ticket, site, f"was refused with {summary(error)}")

    def refuse(self, keywords: dict[str, Any], site: Site, error: BaseException) -> None:
        """Take the numbers of a call that `error` has kept from being made, and fail its peers."""
        tickets: list[Ticket] = []
        with contextlib.suppress(MillstreamError):
            self.take(keywords, tickets)
        self.withdraw(tickets, site, error)

    def request(
        self, stream: Any, args: tuple[Any, ...], keywords: dict[str, Any], site: Site
    ) -> tuple[Sequence[Role], CollectiveRequest]:
        """Check a call."""
        raise NotImplementedError


class Participation:
    """A request to take part in a collective. It is checked only once it has taken its number."""

    def __init__(
        self,
        collective: Operation,
        stream: Any,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        site: Site,
    ) -> None:
        self.collective = collective
        self.keywords = keywords
        self._stream = stream
        self._args = args
        self._site = site

    def check(self) -> tuple[Sequence[Role], CollectiveRequest]:
        return self.collective.request(self._stream, self._args, self.keywords, self._site)

    def submit(self) -> Task:
        tickets: list[Ticket] = []
        try:
            self.collective.take(self.keywords, tickets)
            return self._submit(tickets)
        except BaseException as error:
            self.collective.withdraw(tickets, self._site, error)
            raise

    def _submit(self, tickets: list[Ticket]) -> Task:
        """A plain call that has been made before needn't be checked or described again."""
        context, plans = self.collective.membership.context, self.collective.plans
        if self._stream is None:
            self._stream = context.current_stream()
        key = _plain_key(context, self._stream, self._args, self.keywords)
        plan = plans.get(key)
        if plan is not None:
            operands, out = list(self._args) if plan.sends else [], self.keywords.get("out")
            return self._launch(plan, tickets, operands, None if out is None else [out], None, None)
        roles, request = self.check()
        plan, self._stream = CollectivePlan(request, roles), request.stream
        if key is not None:
            if len(plans) >= _MOST_PLANS:
                del plans[next(iter(plans))]
            plans[key] = plan
        operands, counts = request.operands, request.counts
        return self._launch(plan, tickets, operands, request.outs, counts, request.intake)

    def _launch(
        self,
        plan: CollectivePlan,
        tickets: list[Ticket],
        operands: list[Buffer],
        given: list[Buffer] | None,
        counts: Any,
        intake: Operands | None,
    ) -> Task:
        stream: BaseStream = self._stream
        membership, site = self.collective.membership, self._site
        targets: list[Any] = []
        outs = self._allocate(plan, operands, targets) if given is None else given
        read, written = _regions(operands), _regions(outs) if given is None or plan.receives else []
        if type(counts) is Buffer:
            read.append(counts.region)
            counts = counts.place()
        if plan.receives and given is not None and plan.calls is None:
            # A view of unknown shape stands for its whole buffer, which writing it must not heal.
            read += [out.region for out in outs if out.layout is None]
        if plan.receives and not targets:
            targets = _sources(outs, plan)
        work = CollectiveWork(membership, plan, tickets, _sources(operands, plan), targets, counts)
        work.reads, work.writes = read, written

        transport, loan = membership.transport, None
        if not plan.prompt and transport.remote:
            loan = work.loan = Loan(stream.context.engine, site, read + written)
        if intake is not None:
            work.inputs = intake.inputs
            intake.commit(work)
        outcome = Outcome()
        try:
            node = stream.enqueue(work, site, (), outcome)
            if loan is not None:
                loan.bind(node)
            for ticket in tickets:
                if not ticket.used:
                    transport.expect(ticket, node)
            return Task.giving(outcome, tuple(outs) if plan.several else outs[0] if outs else None)
        except BaseException:
            # The caller withdraws the tickets, and a task that had got in would wait for ever.
            made = outcome.node
            if made is not None and made is made.lane.last():
                made.engine.cancel(made)
            raise

    def _allocate(
        self, plan: CollectivePlan, operands: list[Buffer], late: list[DynamicOutput]
    ) -> list[Buffer]:
        """The outputs of a call without `out=`. Those of unknown shape are added to `late`."""
        role, pool = plan.roles[-1], self._stream.context.pool
        if not (role.receives or role.kind.to_root):
            return []
        layouts: Sequence[Layout] | None = plan.calls[-1].outs if plan.calls else None
        if layouts is None:
            dtypes: list[DType | None] = [None] * plan.count
            if role.sends:
                dtypes = [foresee_dtype(each, role.op) for each in operands]
            if role.receives:
                late += [DynamicOutput(pool, Outline(dtype)) for dtype in dtypes]
                return [output.buffer() for output in late]
            # Empty, yet written by the task, so that any rank can await it and learn of a failure.
            layouts = [layout_of((0,), np.dtype(dtype)) for dtype in dtypes]
        lane = self._stream.reuse_strand
        return [Buffer.over(pool.allocate(layout, lane, self._site)) for layout in layouts]


def _regions(buffers: list[Buffer]) -> list[Any]:
    return [buffer.region for buffer in buffers]


def _sources(buffers: list[Buffer], plan: CollectivePlan) -> list[Any]:
    """Their arrays, or their places if the call can't be described until the task is ready."""
    return [buffer.place() if plan.calls is None else buffer.array for buffer in buffers]


def _plain_key(
    context: object, stream: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Hashable:
    """All that a call's plan depends on. None unless it is plain: at most one buffer in and one
    out, usable and of known shape, and either the same or in separate allocations."""
    if len(args) > 1 or not (isinstance(stream, BaseStream) and stream.context is context):
        return None
    key: tuple[Hashable, ...] = ()
    operand: Elements | None = None
    if args:
        if not _is_plain(args[0], context):
            return None
        operand = args[0]
        key = (args[0].layout,)
    for name, value in keywords.items():
        if name == "out" and _is_plain(value, context):
            out: Elements = value
            overlaps = operand is not None and out is not operand and out.lease is operand.lease
            if overlaps or out.read_only is not None:
                return None
            key += (name, out.layout, out is operand)
        elif type(value) is str or type(value) is int or value is None:
            key += (name, value)
        else:
            return None
    return key


def _is_plain(value: Any, context: object) -> bool:
    return type(value) is Buffer and value.lease.owner is context and value.layout is not None
