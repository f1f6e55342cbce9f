# A collective as a task: it posts its part, and ends when the transport calls back.


cdef class Posting:
    """Other threads may look at it at any time, so what they read is changed only in place.

    The operands and outputs are arrays, or places if the plan lacks its calls. An output of unknown
    shape is a `DynamicOutput`.
    """

    def __cinit__(self, membership, plan, list tickets):
        self.membership, self.plan, self.tickets = membership, plan, tickets
        self.label, self.kind, self.placement = plan.label, COLLECTIVE, plan.placement
        self.nbytes, self.inputs = self.label.nbytes, ()
        self.is_lent, self.parts, self.ended = True, [], {}

    def __init__(self, *args):
        """In place of `Work`'s, whose fields this has itself."""

    def run(self, Node node not None):
        transport = self.membership.transport
        try:
            if not self.parts:
                self.parts.extend(self.prepare(node))
        except Exception as error:
            self.forgo(node, Failure(error))
            raise
        if node.timed:
            ticket = self.tickets[-1]
            node.tell().meeting = f"{transport.name}:{ticket.channel.key}#{ticket.number}"
        for part in self.parts:
            transport.post(part)
        return PENDING

    cdef list prepare(self, Node node):
        cdef Part part
        cdef list parts = []
        transport, aliased = self.membership.transport, self.plan.aliased
        calls, operands, outs = self.plan.calls, self.operands, self.outs
        if calls is None:
            allocator = self.membership.context.allocator
            calls, operands, outs = self.plan.resolve(allocator, operands, outs, self.counts)
        for ticket, call in zip(self.tickets, calls):
            part = Part.__new__(Part)
            part.work, part.ticket, part.call, part.staged = self, ticket, call, []
            part.node, part.site, part.staging = node, node.site, transport.staging(ticket, call)
            part.inputs = [
                part.staging.read(operands[at], at in aliased) for at in range(len(call.inputs))
            ]
            part.outs = outs if ticket is self.tickets[-1] else ()
            parts.append(part)
        return parts

    cdef part_done(self, Part part, error):
        cdef Node node = part.node
        if node.detail is not None and part.joined is not None:
            node.detail.joined = max(part.joined, node.detail.joined or 0)
        if part.halted and self.loan is not None and self.is_lent:
            self.is_lent = False
            self.loan.abandon(node)
        self.ticket_over(part.ticket, node, error)

    cdef ticket_over(self, Ticket ticket, Node node, error):
        """A second call completes one that Ctrl-C has cut short."""
        error = self.ended.setdefault(ticket, error)
        if len(self.ended) == len(self.tickets):
            self.end_loan()
            if len(self.tickets) > 1:
                errors = [each for each in list(self.ended.values()) if each is not None]
                error = errors[0] if errors else None
            node.lane.engine.resolve(node, None, error)

    cdef end_loan(self):
        if self.loan is not None and self.is_lent:
            self.loan.end()
            self.is_lent = False

    def forgo(self, node, failure):
        self.end_loan()
        self.membership.withdraw(self.tickets, node, failure)

    def interrupt(self, node, abandon):
        """A collective can be called off for as long as it is waiting for its peers."""
        ends = False
        for ticket in self.tickets:
            if self.membership.transport.withdraw(ticket, node.site, "was cancelled"):
                ends = True
                self.ticket_over(ticket, node, cancelled(node))
        if abandon and self.loan is not None and self.is_lent:
            self.loan.abandon(node)
            node.engine.resolve(node, None, cancelled(node))
            return True
        return ends

    def needs_peers(self):
        return True

    def awaits(self):
        parts, transport = self.parts.copy(), self.membership.transport
        # Between two of its posts it is not waiting, and a peer's wait for it is about to end.
        if not all(part.ticket.used for part in parts):
            return ()
        return [peer for part in parts for peer in transport.awaits(part.ticket)]

    def status(self):
        waits = [self.membership.transport.status(part.ticket) for part in self.parts.copy()]
        return ", and ".join(filter(None, waits)) or None

    def release(self):
        self.outs, self.operands, self.counts = [], [], None
        self.parts.clear()
        # An error's traceback may hold this. A ticket that has yet to end still ends the loan.
        for ticket in self.tickets:
            if self.ended.get(ticket) is not None:
                self.ended[ticket] = None


class CollectiveWork(Posting, Work):
    pass
