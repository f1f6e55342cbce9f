"""A collective as a task: it posts its part, and ends when the transport calls back."""

from collections.abc import Iterable, Sequence
from typing import Any

from millstream.kernels.collectives.calls import BARRIER, Call, result_dtype
from millstream.kernels.collectives.membership import Membership
from millstream.kernels.collectives.request import CollectiveRequest, Role, check_room
from millstream.kernels.collectives.transport import Part, Ticket, is_small
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout
from millstream.memory.pending import Pending, Placed
from millstream.memory.spec import DType
from millstream.streams.copies.transfers import CHEAP_BYTES
from millstream.streams.dynamic_output import DynamicOutput
from millstream.streams.engine.core import Node
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.failure import Failure, cancelled
from millstream.streams.engine.loans import Loan
from millstream.streams.engine.work import PENDING, Kind, Placement, Work
from millstream.tracing.record.records import Label

_COLLECTIVE = Kind.COLLECTIVE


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
    roles: Sequence[Role], inputs: Sequence[Layout], counts: Any, outs: Sequence[Layout] | None
) -> list[Call]:
    return [role.describe(inputs if role.sends else (), counts, outs) for role in roles]


def foresee_dtype(operand: Buffer, op: str | None) -> DType | None:
    # Not `operand.dtype`, which would make a dynamic shape known if its producer is over.
    dtype = operand.outline().dtype
    return None if dtype is None else result_dtype(dtype, op)


class CollectiveWork(Work):
    """Other threads may look at it at any time, so what they read is changed only in place."""

    def __init__(
        self,
        membership: Membership,
        plan: CollectivePlan,
        tickets: list[Ticket],
        operands: list[Any],
        outs: list[Any],
        counts: Any,
    ) -> None:
        """The operands and outputs are arrays, or places if the plan lacks its calls. An output of
        unknown shape is a `DynamicOutput`."""
        super().__init__(plan.label, _COLLECTIVE, plan.placement, (), ())
        self.loan: Loan | None = None  # Set before the submit.
        self._lent = True  # Whether it is for this task to end the loan.
        self._tickets = tickets
        self._plan = plan
        self._membership = membership
        self._parts: list[Part] = []
        self._ended: dict[Ticket, BaseException | None] = {}
        # The rest is only for `run`.
        self._operands = operands
        self._outs = outs
        self._counts = counts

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
        calls, operands, outs = plan.calls, self._operands, self._outs
        if calls is None:
            calls, operands, outs = self._resolve()
        parts = []
        for index, ticket in enumerate(self._tickets):
            call = calls[index]
            staging = transport.staging(ticket, call)
            sent = []
            for position in range(len(call.inputs)):
                sent.append(staging.read(operands[position], position in plan.aliased))
            received = outs if index == len(calls) - 1 else ()
            parts.append(Part(ticket, call, node, staging, sent, received, self._part_done))
        return parts

    def _resolve(self) -> tuple[list[Call], list[Any], list[Any]]:
        """The calls, operands and outputs, now that all shapes and counts are known."""
        operands, counts = [place.resolve() for place in self._operands], self._counts
        late = bool(self._outs) and type(self._outs[0]) is DynamicOutput
        places = [] if late else [place.resolve() for place in self._outs]
        if isinstance(counts, Placed | Pending):
            counts = self._membership.context.allocator.to_host(counts.resolve().array).tolist()
        room = [place.layout for place in places] or None
        calls = _describe(self._plan.roles, [place.layout for place in operands], counts, room)
        outs = self._outs if late else [place.array for place in places]
        return calls, [place.array for place in operands], outs

    def _part_done(self, part: Part, error: BaseException | None) -> None:
        node = part.node
        if node.detail is not None and part.joined is not None:
            node.detail.joined = max(part.joined, node.detail.joined or 0)
        if part.halted and self.loan is not None and self._lent:
            self._lent = False
            self.loan.abandon(node)
        self._ticket_over(part.ticket, node, error)

    def _ticket_over(self, ticket: Ticket, node: Node, error: BaseException | None) -> None:
        """A second call completes one that Ctrl-C has cut short."""
        error = self._ended.setdefault(ticket, error)
        if len(self._ended) == len(self._tickets):
            self._end_loan()
            if len(self._tickets) > 1:
                errors = [each for each in list(self._ended.values()) if each is not None]
                error = errors[0] if errors else None
            engine: Engine = node.engine
            engine.resolve(node, None, error)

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
            node.engine.resolve(node, None, cancelled(node))
            return True
        return ends

    def needs_peers(self) -> bool:
        return True

    def awaits(self) -> Iterable[Node]:
        parts, transport = self._parts.copy(), self._membership.transport
        # Between two of its posts it is not waiting, and a peer's wait for it is about to end.
        if not all(part.ticket.used for part in parts):
            return ()
        return [peer for part in parts for peer in transport.awaits(part.ticket)]

    def status(self) -> str | None:
        waits = [self._membership.transport.status(part.ticket) for part in self._parts.copy()]
        return ", and ".join(filter(None, waits)) or None

    def release(self) -> None:
        self._outs, self._operands, self._counts = [], [], None
        self._parts.clear()
        # An error's traceback may hold this. A ticket that has yet to end still ends the loan.
        for ticket in self._tickets:
            if self._ended.get(ticket) is not None:
                self._ended[ticket] = None
