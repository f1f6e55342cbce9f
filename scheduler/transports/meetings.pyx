"""The book of collectives that are gathering. `meetings.pyi` says what each name does."""

cimport cython

from millstream.base.native cimport clock
from millstream.kernels.collectives.core cimport Ticket

import contextlib
import threading

from millstream.base.errors import DeadlockError
from millstream.scheduler.transports import reports
from millstream.scheduler.transports.reports import BrokenGroupError, Entry, peer_failed

NEARLY = 0.9


@cython.final
cdef class Meeting:
    def __cinit__(self, Channel channel not None, number, order):
        self.channel, self.number, self.order = channel, number, order
        self.entries, self.expected, self.parts = {}, {}, {}

    cpdef bint is_full(self) noexcept:
        return len(self.entries) == len(self.channel.members)

    @property
    def title(self):
        return reports.title(self.channel, self.number)

    def missing(self):
        members = self.channel.members
        return [rank for seat, rank in enumerate(members) if seat not in self.entries]


@cython.final
cdef class Book:
    def __cinit__(self, clock):
        self.waiting, self.meetings, self.departed, self.broken = {}, {}, {}, {}
        self.clock, self.failed = clock, []
        lock = threading.RLock()  # Unlike a plain one, it knows its holder. See `let_go`.
        self.acquire, self.release = lock.acquire, lock.release

    def __enter__(self):
        self.acquire()

    def __exit__(self, *exc_info):
        if not self.failed:
            self.release()
            return
        failed, self.failed = self.failed, []
        self.release()
        for part, (error, text) in failed:
            part.finish(error(text))

    def let_go(self):
        with contextlib.suppress(RuntimeError):
            self.release()

    def now(self):
        return clock() if self.clock is None else self.clock()

    def __iter__(self):
        return iter(list(self.meetings.values()))

    def find(self, key, number):
        return self.meetings.get((key, number))

    cpdef Meeting meeting(self, Channel channel, number):
        cdef Meeting meeting = self.meetings.get((channel.key, number))
        if meeting is None:
            self.orders += 1
            meeting = Meeting.__new__(Meeting, channel, number, self.orders)
            self.meetings[channel.key, number] = meeting
            if self.departed:
                self.excuse_departed(meeting, None)
            if channel.group in self.broken:
                report = self.broken[channel.group]
                text = f"The group can't be used, since an earlier call timed out:\n{report}"
                meeting.verdict = BrokenGroupError, text
        return meeting

    cpdef Meeting join(self, Part part, entry):
        cdef Ticket ticket = part.ticket
        ticket.used = True
        cdef Meeting meeting = self.meeting(ticket.channel, ticket.number)
        if not meeting.parts:
            meeting.since = self.now()
            self.waiting[meeting] = None
        meeting.parts[ticket.seat] = part
        self.enter(meeting, ticket.seat, entry)
        return meeting

    def withdraw(self, Ticket ticket not None, entry):
        if ticket.used:
            meeting = self.find(ticket.channel.key, ticket.number)
            if meeting is None or meeting.parts.pop(ticket.seat, None) is None:
                return None
        else:
            ticket.used = True
            meeting = self.meeting(ticket.channel, ticket.number)
        self.enter(meeting, ticket.seat, entry)
        return meeting

    cpdef enter(self, Meeting meeting, seat, entry):
        meeting.entries[seat] = entry
        if meeting.expected:
            meeting.expected.pop(seat, None)
        if entry.excuse:
            meeting.excused = True
        if meeting.excused or meeting.verdict:
            self.dismiss(meeting)

    cpdef list close(self, Meeting meeting):
        del self.waiting[meeting]
        del self.meetings[meeting.channel.key, meeting.number]
        parts, meeting.parts = meeting.parts, {}
        return list(parts.values()) if len(parts) == 1 else [parts[at] for at in sorted(parts)]

    def fail(self, Meeting meeting not None, verdict):
        meeting.verdict = meeting.verdict or verdict
        self.dismiss(meeting)

    def overdue(self, seconds):
        since = self.now() - seconds * 1e9
        found = []
        for meeting in self.waiting:
            if meeting.since > since:
                break
            found.append(meeting)
        return found

    def is_broken(self, group):
        return group in self.broken

    def break_group(self, group, report):
        self.broken.setdefault(group, report)
        for meeting in self:
            if meeting.channel.group == group:
                self.fail(meeting, (DeadlockError, report))

    def depart(self, rank, taken, excuse):
        self.departed[rank] = taken, excuse
        missed = [meeting for meeting in self if self.excuse_departed(meeting, rank)]
        for meeting in missed:
            self.dismiss(meeting)
        return missed

    cdef bint excuse_departed(self, Meeting meeting, only) except -1:
        channel, found = meeting.channel, False
        for seat, rank in enumerate(channel.members):
            if rank in self.departed and only in (None, rank) and seat not in meeting.entries:
                taken, excuse = self.departed[rank]
                if meeting.number >= taken.get((channel.key, seat), 0):
                    meeting.entries[seat] = Entry(None, "", excuse)
                    meeting.excused = found = True
        return found

    cdef dismiss(self, Meeting meeting):
        """Fail the parts of a meeting that can't take place, and forget it once all have come."""
        if meeting.parts:
            verdict = meeting.verdict or (
                peer_failed,
                reports.absence(meeting.channel, meeting.number, meeting.entries),
            )
            self.failed += [(part, verdict) for part in meeting.parts.values()]
            meeting.parts = {}  # Whoever has the old ones can still finish them after Ctrl-C.
        self.waiting.pop(meeting, None)
        if meeting.is_full():
            self.meetings.pop((meeting.channel.key, meeting.number), None)

    def keeps_waiting(self, ticket):
        meeting = self.find(ticket.channel.key, ticket.number)
        if meeting is None or meeting not in self.waiting or ticket.seat not in meeting.entries:
            return None
        return meeting

    def status(self, ticket):
        meeting = self.keeps_waiting(ticket)
        if meeting is None or not (missing := meeting.missing()):
            return None
        return f"waits for {reports.name_ranks(missing)} to join {meeting.title}"
