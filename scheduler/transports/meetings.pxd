cimport cython

from millstream.base cimport native
from millstream.kernels.collectives.transport cimport Channel, Part, Ticket

@cython.final
cdef class Meeting:
    cdef readonly Channel channel
    cdef readonly object number, order, verdict
    cdef readonly dict entries, expected, parts
    cdef readonly long long since
    cdef public object state
    cdef bint excused

    cpdef bint is_full(self) except -1

@cython.final
cdef class Book:
    cdef readonly dict waiting
    cdef object _clock, _lock
    cdef dict _meetings, _departed, _broken
    cdef long long _orders
    cdef list _failed

    cpdef long long now(self)
    cpdef Meeting find(self, key, number)
    @cython.locals(meeting=Meeting)
    cpdef Meeting meeting(self, Channel channel, number)
    @cython.locals(meeting=Meeting, ticket=Ticket)
    cpdef Meeting join(self, Part part, entry)
    @cython.locals(meeting=Meeting)
    cpdef Meeting withdraw(self, Ticket ticket, entry)
    cpdef enter(self, Meeting meeting, seat, entry)
    @cython.locals(parts=dict)
    cpdef list close(self, Meeting meeting)
    cpdef fail(self, Meeting meeting, verdict)
    cdef bint _excuse_departed(self, Meeting meeting, only) except -1
    cdef _dismiss(self, Meeting meeting)
