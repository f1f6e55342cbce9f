"""Agreeing on a call between processes. `core.pyi` says what each name does."""

cimport cython

from millstream.base.native cimport clock
from millstream.kernels.collectives.core cimport Channel, Part, Ticket
from millstream.scheduler.transports.meetings cimport Book, Meeting

from functools import partial

import numpy as np
from msgspec.structs import astuple

from millstream.base.errors import CollectiveError
from millstream.kernels.collectives.calls import Disagreement, is_small, results
from millstream.scheduler.transports import exchange, movement, reports
from millstream.scheduler.transports.remote import headers
from millstream.scheduler.transports.remote.crossings import Commitments
from millstream.scheduler.transports.remote.messages import Enter, Excuse
from millstream.scheduler.transports.remote.rounds import rounds
from millstream.scheduler.transports.reports import Entry
from millstream.streams.engine.failure import summary

LINGER = 400e-6

cdef long long LINGER_NS = int(1e9 * LINGER), LONG_WAIT_NS = 3 * LINGER_NS
cdef long long LONGEST_HELP_NS = 5 * LINGER_NS  # However many answers keep coming.
cdef Py_ssize_t MOST_HEADERS = 256


@cython.final
cdef class Line:
    cdef Channel channel
    cdef list peers
    cdef list relays  # Each message of a meeting: the seats whose entries it has, and who gets it.
    cdef bint slow  # Whether its last call had a long wait.
    cdef dict headers
    cdef tuple agreed
    cdef long long all_full  # The meetings below this number have been full, and so have these:
    cdef set also_full

    def __init__(self, channel, rank):
        members, size = channel.members, len(channel.members)
        seat = members.index(rank)
        self.channel = channel
        self.peers = [each for each in members if each != rank]
        self.relays = []
        for _, hops in rounds(size) if self.peers else ():
            for length, reach, _ in hops:
                if not self.relays or len(self.relays[-1][0]) != reach:
                    self.relays.append(([(seat - back) % size for back in range(reach)], []))
                self.relays[-1][1].append(members[(seat + length) % size])
        self.headers = {}
        self.agreed = [], ()
        self.also_full = set()

    cdef tuple describe(self, call, site):
        """A loop repeats the very same objects, which the entry keeps alive for their ids."""
        key = id(call), id(site)
        found = self.headers.get(key)
        if found is None:
            if len(self.headers) >= MOST_HEADERS:
                self.headers.clear()
            entry = Entry(call, site)
            small = is_small(call, len(self.channel.members))
            found = self.headers[key] = entry, headers.encode(self.channel, entry), small
        return found

    cdef results(self, list calls):
        if calls != self.agreed[0]:
            self.agreed = calls, results(calls)
        return self.agreed[1]

    cpdef bint was_full(self, long long number) except -1:
        return number < self.all_full or number in self.also_full

    cdef note_full(self, long long number):
        if number == self.all_full:
            self.all_full += 1
            while self.also_full and self.all_full in self.also_full:
                self.also_full.remove(self.all_full)
                self.all_full += 1
        elif number > self.all_full:
            self.also_full.add(number)


@cython.final
cdef class Heard:
    cdef Line line
    cdef readonly dict words
    cdef Py_ssize_t relayed  # How many of the line's relays have gone. Under the book.
    cdef object made_commitments

    def __cinit__(self, Line line not None):
        self.line, self.words = line, {}

    def commitments(self):
        if self.made_commitments is None:
            self.made_commitments = Commitments()
        return self.made_commitments


cdef class Agreement:
    cdef readonly Book book
    cdef readonly object link, crossings, poll
    cdef public dict handlers
    cdef object outbox
    cdef dict open
    cdef dict lines  # Under the book.
    cdef list full  # Under the book.

    def __init__(self, link, crossings, poll):
        self.link, self.crossings, self.open, self.poll = link, crossings, crossings.open, poll
        self.outbox, self.book, self.lines, self.full = link.outbox, Book(None), {}, []

    def post(self, Part part not None):
        cdef Ticket ticket = part.ticket
        cdef Meeting meeting
        cdef Line line
        with self.book:
            if ticket.used:
                return
            line = self.line(ticket.channel)
            entry, header, small = line.describe(part.call, part.site)
            payload = None
            if small and part.staging.on_host:
                payload = [array.tobytes() for array in part.inputs]
            meeting = self.book.join(part, entry)
            if meeting.verdict is None:
                self.heard(meeting).words[ticket.seat] = ticket.seat, header, payload
                self.relay(meeting)
        self.poll(None if line.slow else part)

    cpdef Line line(self, Channel channel):
        line = self.lines.get(channel.key)
        if line is None:
            line = self.lines[channel.key] = Line(channel, self.link.rank)
        return line

    cpdef Heard heard(self, Meeting meeting):
        if meeting.state is None:
            meeting.state = Heard(self.line(meeting.channel))
        return meeting.state

    cpdef relay(self, Meeting meeting):
        cdef Heard heard = self.heard(meeting)
        cdef Line line = heard.line
        while heard.relayed < len(line.relays):
            seats, peers = line.relays[heard.relayed]
            words = []
            for seat in seats:
                if seat not in meeting.entries:
                    return
                if seat in heard.words:
                    words.append(heard.words[seat])
            if words:
                self.link.send(peers, Enter(meeting.number, words))
            heard.relayed += 1
        if meeting.is_full() and not line.was_full(meeting.number):
            line.note_full(meeting.number)
            if meeting.parts:
                self.full.append(meeting)

    def excuse(self, ticket, entry):
        header = headers.encode(ticket.channel, entry)
        peers = self.line(ticket.channel).peers
        self.link.send(peers, Excuse(ticket.number, ticket.seat, header))

    def pending(self):
        return bool(self.book.waiting or self.open or self.link.busy())

    cpdef bint converse(self) except -1:
        if self.outbox:
            self.link.flush()
        cdef list arrivals = self.link.receive()
        for peer, _, message in arrivals:
            if type(message) is Enter:
                self.on_enter(peer, message.number, message.words)
            else:
                self.handlers[type(message)](peer, *astuple(message))
        progressed = self.settle() or bool(arrivals)
        if self.open and self.crossings.advance(brief=True):
            progressed = True
        if self.outbox:
            self.link.flush()
        return progressed

    def help_along(self, Part part not None):
        cdef long long start = clock(), now = start, active = start
        while now - active < LINGER_NS and now - start < LONGEST_HELP_NS:
            progressed = self.converse()
            if part.over or (progressed and self.crossings.long):
                return
            now = clock()
            if progressed:
                active = now

    cdef on_enter(self, peer, number, list words):
        cdef Meeting meeting
        cdef Heard heard
        channel, entry = headers.decode(words[0][1])
        with self.book:
            if self.line(channel).was_full(number):  # Excuses have overtaken these.
                return
            meeting = self.book.meeting(channel, number)
            heard, decoded = self.heard(meeting), words[0][1]
            for word in words:
                seat, header, _ = word
                if header != decoded:
                    entry, decoded = headers.decode(header)[1], header
                if seat not in meeting.entries:
                    heard.words[seat] = word
                    self.book.enter(meeting, seat, entry)
            self.relay(meeting)

    cdef bint settle(self) except -1:
        """Go ahead with the meetings that are full. Returns whether there were any."""
        cdef Meeting meeting
        if not self.full:
            return False
        with self.book:
            # A withdrawal that came right behind the last entry has left one without parts.
            closed = []
            for meeting in self.full:
                if meeting.parts:
                    closed.append((meeting, self.book.close(meeting)))
            self.full.clear()
        for meeting, parts in closed:
            if len(parts) < len(meeting.entries):
                self.begin(meeting, parts[0])
                continue
            among_ourselves = exchange.prepare(meeting, parts)
            if among_ourselves is not None:
                among_ourselves.carry()
        return True

    cdef begin(self, Meeting meeting, Part part):
        cdef Channel channel = meeting.channel
        cdef Ticket ticket = part.ticket
        cdef Heard heard = self.heard(meeting)
        if part.node.timed:
            part.joined = part.node.engine.now()
        heard.line.slow = clock() - meeting.since > LONG_WAIT_NS
        cdef list calls = []
        cdef bint small = True
        for seat in range(len(channel.members)):
            calls.append(meeting.entries[seat].call)
            small = small and heard.words[seat][2] is not None
        error = None
        try:
            outputs = part.outputs(heard.line.results(calls)[ticket.seat])
            if channel.paired or not small:
                fill = partial(fill_outputs, heard, calls, part.inputs, ticket.seat, outputs)
                commitments = heard.commitments()
                self.crossings.commit(
                    meeting, part, calls, outputs, commitments, fill if small else None
                )
                return
            fill_outputs(heard, calls, part.inputs, ticket.seat, outputs)
        except Disagreement as field:
            text = reports.mismatch(channel, ticket.number, meeting.entries, str(field))
            error = CollectiveError(text)
        except Exception as caught:
            if (channel.key, ticket.number) in self.open:  # Too late for an excuse.
                raise
            with self.book:
                self.excuse(ticket, Entry(None, part.site, f"failed with {summary(caught)}"))
            part.finish(caught)
            return
        part.finish(error)


cpdef fill_outputs(Heard heard, list calls, own, seat, list outputs):
    """Work out this rank's results from the inputs that came with the entries."""
    if not outputs:
        return
    inputs = [own] * len(calls)
    for other, _, payload in heard.words.values():
        if other != seat and payload is not None:
            layouts = calls[other].inputs
            inputs[other] = [
                np.frombuffer(payload[at], layouts[at].dtype) for at in range(len(layouts))
            ]
    op = calls[0].op
    if op is None or calls[0].kind.splits:
        movement.move(calls, inputs, {seat: outputs})
        return
    for position, output in enumerate(outputs):
        movement.fold(op, [arrays[position] for arrays in inputs], output)
