"""A collective as a task: it posts its part, and ends when the transport calls back."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from millstream.kernels.collectives.calls import BARRIER, Call, result_dtype
from millstream.kernels.collectives.membership import Membership
from millstream.kernels.collectives.request import CollectiveRequest, Role, check_room
from millstream.kernels.collectives.transport import Part, Ticket, is_small
from millstream.memory.buffer import Buffer
from millstream.memory.pending import Pending, Placed
from millstream.memory.spec import DType, Layout, layout_of
from millstream.streams.dynamic_output import DynamicOutput
from millstream.streams.engine.failure import Failure, cancelled
from millstream.streams.engine.loans import Loan
from millstream.streams.engine.node import Node, Outcome
from millstream.streams.engine.work import PENDING, Kind, Placement, Work
from millstream.streams.task import Task
from millstream.streams.transfers import CHEAP_BYTES
from millstream.tracing.records import Label

_COLLECTIVE = Kind.COLLECTIVE


@attrs.frozen
class CollectivePlan:
    """All about a call that follows from its layouts and keywords, and so can be used again."""

    roles: Sequence[Role]  # Only `send_recv` has two: a send, and a recv.
    calls: Sequence[Call] | None
    label: Label
    aliased: Sequence[int]
    placement: Placement
    prompt: bool  # It ends as soon as all have joined, on any transport.

    @classmethod
    def of(cls, request: CollectiveRequest, roles: Sequence[Role]) -> "CollectivePlan":
        calls, role = describe_early(request, roles), roles[-1]
        inputs = [buffer._layout for buffer in request.operands if buffer._layout]
        outs: Sequence[Layout] = ()
        if request.outs is not None and role.receives:
            outs = [buffer._layout for buffer in request.outs if buffer._layout]
        elif calls is not None:
            outs = calls[-1].outs or ()
        known = [*inputs, *outs]
        label = Label(request.name, "collective", known, sum(each.nbytes for each in known))
        aliased = request.aliased(roles[0].kind)
        # Posting is quick, unless the operands must first be copied.
        plain = not aliased and all(layout.contiguous for layout in known)
        light = calls is not None and (plain or label.nbytes <= CHEAP_BYTES)
        on_host = request.stream._context.allocator.on_host
        placement = Placement.LOOP if light and on_host else Placement.WORKER
        small = on_host and calls is not None and is_small(calls[0], role.size)
        prompt = role.kind is BARRIER or (role.kind.reduces and small)
        return cls(roles, calls, label, aliased, placement, prompt)


def launch(
    membership: Membership,
    request: CollectiveRequest,
    plan: CollectivePlan,
    tickets: list[Ticket],
) -> Task:
    stream, site, role = request.stream, request.site, plan.roles[-1]
    work = CollectiveWork(membership, request, plan, tickets)
    read = request.operands
    if type(request.counts) is Buffer:
        read = [*read, request.counts]
    late: list[DynamicOutput] = []
    outs = written = request.outs or []
    if request.outs is None:
        outs = written = _allocate(request, role, plan.calls[-1] if plan.calls else None, late)
    elif not role.receives:
        written = []
    elif plan.calls is None:
        # A view of unknown shape stands for its whole buffer, which writing it must not heal.
        read = [*read, *(out for out in outs if out._layout is None)]
    if role.receives:
        work.outs = late or [out._place() for out in outs]
    work.reads = [buffer._region for buffer in read]
    work.writes = [buffer._region for buffer in written]

    transport, loan = membership.transport, None
    if transport.remote and not plan.prompt:
        loan = work.loan = Loan(stream._context.engine, site, [*work.reads, *work.writes])
    request.intake.commit(work)
    outcome = Outcome()
    try:
        node = stream._enqueue(work, site, (), outcome)
        if loan is not None:
            loan.bind(node)
        for ticket in tickets:
            if not ticket.used:
                transport.expect(ticket, node)
        return Task(node, outcome, tuple(outs) if request.several else outs[0] if outs else None)
    except BaseException:
        # The caller withdraws the tickets, and a task that had got in would wait for ever.
        made: Node | None = getattr(outcome, "node", None)
        if made is not None and made is made.lane.last():
            made.lane.engine.cancel(made)
        raise


def describe_early(request: CollectiveRequest, roles: Sequence[Role]) -> list[Call] | None:
    """Each role's call, or None if that must wait until the task is ready."""
    inputs = [buffer._layout for buffer in request.operands if buffer._layout]
    outs = request.like
    if request.outs is not None and roles[-1].receives:
        outs = [buffer._layout for buffer in request.outs if buffer._layout]
        if len(outs) < len(request.outs):
            return None
    if len(inputs) < len(request.operands) or isinstance(request.counts, Buffer):
        return None
    calls = _describe(roles, inputs, request.counts, outs)
    if request.like is not None and calls[-1].outs is not None:
        check_room(request.name, tuple(request.like), calls[-1].outs)
    return calls


def _describe(
    roles: Sequence[Role], inputs: Sequence[Layout], counts: Any, outs: Sequence[Layout] | None
) -> list[Call]:
    return [role.describe(inputs if role.sends else (), counts, outs) for role in roles]


def _allocate(
    request: CollectiveRequest, role: Role, call: Call | None, late: list[DynamicOutput]
) -> list[Buffer]:
    """The outputs of a call without `out=`. Those of unknown shape are added to `late`."""
    stream = request.stream
    pool = stream._context.pool
    if not (role.receives or role.kind.to_root):
        return []
    if call is not None and call.outs is not None:
        layouts: Sequence[Layout] = call.outs
    else:
        dtypes: list[DType | None] = [None] * request.count
        if role.sends:
            dtypes = [foresee_dtype(each, role.op) for each in request.operands]
        if role.receives:
            late += [DynamicOutput(pool, dtype) for dtype in dtypes]
            return [output.buffer() for output in late]
        # Empty, yet written by the task, so that every rank can await it and learn of a failure.
        layouts = [layout_of((0,), np.dtype(dtype)) for dtype in dtypes]
    lane = stream._reuse_lane
    return [Buffer._over(pool.allocate(layout, lane, request.site)) for layout in layouts]


def foresee_dtype(operand: Buffer, op: str | None) -> DType | None:
    # Not `operand.dtype`, which would make a dynamic shape known if its producer is over.
    place = operand._place()
    dtype = place.source.dtype if isinstance(place, Pending) else place.layout.dtype
    return None if dtype is None else result_dtype(dtype, op)


class CollectiveWork(Work):
    """Other threads may look at it at any time, so what they read is changed only in place."""

    def __init__(
        self,
        membership: Membership,
        request: CollectiveRequest,
        plan: CollectivePlan,
        tickets: list[Ticket],
    ) -> None:
        Work.__init__(self, plan.label, _COLLECTIVE, plan.placement)
        self.inputs = request.intake.inputs
        self.loan: Loan | None = None  # Set before the submit.
        self._lent = True  # Whether it is for this task to end the loan.
        self._tickets = tickets
        self._plan = plan
        self._membership = membership
        self._parts: list[Part] = []
        self._ended: dict[Ticket, BaseException | None] = {}
        # The rest is only for `run`.
        self.outs: Sequence[Any] = ()  # Places, or late outputs.
        self._operands = [buffer._place() for buffer in request.operands]
        counts = request.counts
        self._counts = counts._place() if type(counts) is Buffer else counts

    def run(self, node: Node) -> object:
        transport = self._membership.transport
        try:
            if not self._parts:
                self._parts += self._prepare(node)
        except Exception as error:
            self.forgo(node, Failure(error))
            raise
        if node.timed:
            ticket = self._tickets[-1]
            node.tell().meeting = f"{transport.name}:{ticket.channel.key}#{ticket.number}"
        for part in self._parts:
            transport.post(part)
        return PENDING

    def _prepare(self, node: Node) -> list[Part]:
        plan, transport = self._plan, self._membership.transport
        operands = [place.resolve() for place in self._operands]
        late = bool(self.outs) and type(self.outs[0]) is DynamicOutput
        places = [] if late else [place.resolve() for place in self.outs]
        calls = plan.calls
        if calls is None:
            counts = self._counts
            if isinstance(counts, Placed | Pending):
                counts = self._membership.context.allocator.to_host(counts.resolve().array).tolist()
            room = [place.layout for place in places] or None
            calls = _describe(plan.roles, [place.layout for place in operands], counts, room)
        outs = self.outs if late else [place.array for place in places]
        parts = []
        for index, ticket in enumerate(self._tickets):
            call = calls[index]
            staging = transport.staging(ticket, call)
            sent = [
                staging.read(operands[at].array, at in plan.aliased)
                for at in range(len(call.inputs))
            ]
            received = outs if plan.roles[index].receives else ()
            parts.append(Part(ticket, call, node, staging, sent, received, self._part_done))
        return parts

    def _part_done(self, part: Part, error: BaseException | None) -> None:
        node = part.node
        if node.detail is not None and part.joined is not None:
            node.detail.joined = max(part.joined, node.detail.joined or 0)
        if part.stranded and self.loan is not None and self._lent:
            self._lent = False
            self.loan.abandon(node)
        self._ticket_over(part.ticket, node, error)

    def _ticket_over(self, ticket: Ticket, node: Node, error: BaseException | None) -> None:
        """A second call completes one that Ctrl-C has cut short."""
        self._ended.setdefault(ticket, error)
        if len(self._ended) == len(self._tickets):
            self._end_loan()
            errors = [each for each in list(self._ended.values()) if each is not None]
            node.lane.engine.resolve(node, None, errors[0] if errors else None)

    def _end_loan(self) -> None:
        if self.loan is not None and self._lent:
            self.loan.end()
            self._lent = False

    def forgo(self, node: Node, failure: Failure) -> None:
        self._end_loan()
        self._membership.withdraw(self._tickets, node, failure)

    def interrupt(self, node: Node, abandon: bool) -> bool:
        """A collective can be called off for as long as it is waiting for its peers."""
        ends = False
        for ticket in self._tickets:
            if self._membership.transport.withdraw(ticket, node.site, "was cancelled"):
                ends = True
                self._ticket_over(ticket, node, cancelled(node))
        if abandon and self.loan is not None and self._lent:
            self.loan.abandon(node)
            node.lane.engine.resolve(node, None, cancelled(node))
            return True
        return ends

    def needs_peers(self) -> bool:
        return True

    def awaits(self) -> Iterable[Node]:
        parts, transport = self._parts.copy(), self._membership.transport
        # Between two of its posts it is not waiting, and a peer's wait for it is about to end.
        if not all([part.ticket.used for part in parts]):
            return ()
        return [peer for part in parts for peer in transport.awaits(part.ticket)]

    def status(self) -> str | None:
        waits = [self._membership.transport.status(part.ticket) for part in self._parts.copy()]
        return ", and ".join(filter(None, waits)) or None

    def release(self) -> None:
        self.outs, self._operands, self._counts = (), [], None
        self._parts.clear()
        # An error's traceback may hold this. A ticket that has yet to end still ends the loan.
        for ticket in list(self._ended):
            self._ended[ticket] = None
