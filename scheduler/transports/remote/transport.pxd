cimport cython

from millstream.base cimport native
from millstream.kernels.collectives.transport cimport Channel, Part, Staging, Ticket, is_small
from millstream.scheduler.transports.meetings cimport Book, Meeting
from millstream.scheduler.transports.remote.link cimport Link

cdef long long _LINGER_NS, _LONG_WAIT_NS, _LONGEST_HELP_NS

@cython.final
cdef class Line:
    cdef Channel channel
    cdef list peers, relays
    cdef bint slow
    cdef dict _headers
    cdef tuple _agreed
    cdef long long _all_full
    cdef set _also_full

    cdef tuple describe(self, call, site)
    cdef results(self, list calls)
    cdef bint was_full(self, long long number) except -1
    cdef note_full(self, long long number)

@cython.final
cdef class Heard:
    cdef Line line
    cdef dict words
    cdef Py_ssize_t relayed
    cdef object _commitments

    cpdef commitments(self)

@cython.final
cdef class RemoteTransport:
    cdef readonly object rank, size, name, remote, crossings
    cdef readonly Book book
    cdef public Staging host
    cdef Link _link
    cdef object _fabric, _poll
    cdef readonly dict handlers
    cdef dict _lines, _open
    cdef list _full

    cpdef Staging staging(self, Ticket ticket, call)
    @cython.locals(ticket=Ticket, line=Line, meeting=Meeting)
    cpdef post(self, Part part)
    @cython.locals(line=Line)
    cdef Line _line(self, Channel channel)
    cdef Heard _heard(self, Meeting meeting)
    @cython.locals(heard=Heard, line=Line, seats=list, words=list)
    cdef _relay(self, Meeting meeting)
    cpdef bint pending(self) except -1
    @cython.locals(link=Link, arrivals=list, progressed=bint)
    cpdef bint converse(self) except -1
    @cython.locals(now=cython.longlong, start=cython.longlong, active=cython.longlong)
    cpdef help_along(self, Part part)
    @cython.locals(meeting=Meeting, heard=Heard, word=tuple)
    cdef _on_enter(self, peer, number, list words)
    @cython.locals(meeting=Meeting, parts=list)
    cdef bint _settle(self) except -1
    @cython.locals(channel=Channel, ticket=Ticket, heard=Heard, calls=list, small=bint)
    @cython.locals(seat=Py_ssize_t)
    cdef _begin(self, Meeting meeting, Part part)

@cython.locals(inputs=list, payload=list, layouts=tuple, at=Py_ssize_t)
cpdef _fill(Heard heard, list calls, own, seat, list outputs)
