cimport cython

from millstream.kernels.collectives.transport cimport Channel, Ticket
from millstream.streams.context cimport DeviceContext

@cython.final
cdef class Membership:
    cdef readonly object transport
    cdef readonly DeviceContext context
    cdef readonly dict taken, groups
    cdef public bint left
    cdef list _let_down

    cpdef take(self, Channel channel, seat, list tickets)
