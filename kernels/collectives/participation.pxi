# Submitting a collective: take its numbers, find its plan, allocate, and submit.

cdef Py_ssize_t MOST_PLANS = 256


cpdef take_ticket(membership, Channel channel, seat, list tickets):
    (<BaseContext?>membership.context).engine.check_submitter()
    if membership.left:
        raise ClosedError("This rank's worker has returned, so it can join nothing more.")
    cdef dict taken = membership.taken
    key = channel.key, seat
    number = taken.get(key, 0)
    tickets.append(Ticket.__new__(Ticket, channel, number, seat))
    taken[key] = number + 1


cdef class Operation:
    cdef readonly object membership
    cdef readonly Channel channel
    cdef object seat
    cdef dict plans

    def __init__(self, membership, Channel channel not None, seat):
        self.membership, self.channel, self.seat, self.plans = membership, channel, seat, {}

    cpdef take(self, dict keywords, list tickets):
        take_ticket(self.membership, self.channel, self.seat, tickets)

    def withdraw(self, tickets, site, error):
        transport = self.membership.transport
        for ticket in tickets:
            if not ticket.used:
                transport.withdraw(ticket, site, f"was refused with {summary(error)}")

    def refuse(self, keywords, site, error):
        cdef list tickets = []
        with contextlib.suppress(MillstreamError):
            self.take(keywords, tickets)
        self.withdraw(tickets, site, error)


@cython.final
cdef class Participation:
    cdef readonly Operation collective
    cdef readonly dict keywords
    cdef object stream, site
    cdef tuple args

    def __cinit__(self, Operation collective not None, stream, tuple args, dict keywords, site):
        self.collective, self.stream, self.site = collective, stream, site
        self.args, self.keywords = args, keywords

    def check(self):
        return self.collective.request(self.stream, self.args, self.keywords, self.site)

    def submit(self):
        cdef list tickets = []
        try:
            self.collective.take(self.keywords, tickets)
            return self.plan_and_launch(tickets)
        except BaseException as error:
            self.collective.withdraw(tickets, self.site, error)
            raise

    cdef plan_and_launch(self, list tickets):
        """A plain call that has been made before needn't be checked or described again."""
        cdef BaseContext context = self.collective.membership.context
        cdef dict plans = self.collective.plans
        if self.stream is None:
            self.stream = context.current_stream()
        key = plain_key(context, self.stream, self.args, self.keywords)
        plan = plans.get(key)
        if plan is not None:
            operands, out = list(self.args) if plan.sends else [], self.keywords.get("out")
            return self.launch(plan, tickets, operands, None if out is None else [out], None, None)
        roles, request = self.check()
        plan, self.stream = CollectivePlan(request, roles), request.stream
        if key is not None:
            if len(plans) >= MOST_PLANS:
                del plans[next(iter(plans))]
            plans[key] = plan
        operands, counts = request.operands, request.counts
        return self.launch(plan, tickets, operands, request.outs, counts, request.intake)

    cdef launch(self, plan, list tickets, list operands, list given, counts, intake):
        cdef BaseStream stream = self.stream
        cdef Posting work = CollectiveWork(self.collective.membership, plan, tickets)
        cdef bint receives = plan.receives, is_late = plan.calls is None
        cdef list targets = []
        cdef list outs = given
        if outs is None:
            outs = plan.allocate(stream, self.site, operands, targets)
        work.reads = regions_of(operands)
        work.writes = regions_of(outs) if given is None or receives else []
        if type(counts) is Buffer:
            work.reads.append(counts.region)
            counts = counts.place()
        if receives and given is not None and is_late:
            # A view of unknown shape stands for its whole buffer, which writing it must not heal.
            work.reads += [out.region for out in outs if out.layout is None]
        work.operands, work.counts = sources_of(operands, is_late), counts
        work.outs = sources_of(outs, is_late) if receives and not targets else targets

        transport = work.membership.transport
        if not plan.prompt and transport.remote:
            work.loan = Loan(stream.context.engine, self.site, work.reads + work.writes)
        if intake is not None:
            work.inputs = intake.inputs
            intake.commit(work)
        cdef Outcome outcome = Outcome.__new__(Outcome)
        try:
            node = stream.enqueue(work, self.site, (), outcome)
            if work.loan is not None:
                work.loan.bind(node)
            for ticket in tickets:
                if not (<Ticket>ticket).used:
                    transport.expect(ticket, node)
            made = tuple(outs) if plan.several else outs[0] if outs else None
            return outcome.with_outputs(Task, made)
        except BaseException:
            # The caller withdraws the tickets, and a task that had got in would wait for ever.
            node = outcome.node
            if node is not None and node is node.lane.last():
                node.engine.cancel(node)
            raise


cdef list regions_of(list buffers):
    return [(<View?>buffer).get_region() for buffer in buffers]


cdef list sources_of(list buffers, bint is_late):
    """Their arrays, or their places if the call can't be described until the task is ready."""
    return [buffer.place() if is_late else (<View?>buffer).get_array() for buffer in buffers]


cdef plain_key(context, stream, tuple args, dict keywords):
    """All that a call's plan depends on. None unless it is plain: at most one buffer in and one
    out, usable and of known shape, and either the same or in separate allocations."""
    cdef tuple key = ()
    cdef View operand = None, out
    if len(args) > 1 or not isinstance(stream, BaseStream):
        return None
    if (<BaseStream>stream).context is not context or (args and not is_plain(args[0], context)):
        return None
    if args:
        operand = args[0]
        key = (operand.layout,)
    for name, value in keywords.items():
        if name == "out" and is_plain(value, context):
            out = value
            overlaps = operand is not None and out is not operand and out.lease is operand.lease
            if overlaps or out.read_only is not None:
                return None
            key += (name, out.layout, out is operand)
        elif type(value) is str or type(value) is int or value is None:
            key += (name, value)
        else:
            return None
    return key


cdef bint is_plain(value, context) noexcept:
    if type(value) is not Buffer:
        return False
    return (<View>value).lease.owner is context and (<View>value).layout is not None
