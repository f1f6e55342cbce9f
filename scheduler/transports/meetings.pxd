cimport cython

from millstream.kernels.collectives.core cimport Channel, Part

@cython.final
cdef class Meeting:
    cdef readonly Channel channel
    cdef readonly object number, order, verdict
    cdef readonly dict entries, expected, parts
    cdef readonly long long since
    cdef public object state
    cdef bint excused  # Whether any entry has an excuse.
    cpdef bint is_full(self) noexcept

@cython.final
cdef class Book:
    cdef readonly dict waiting
    cdef object clock, acquire, release
    cdef dict meetings, departed
    cdef dict broken  # Each group that has timed out, with the report.
    cdef long long orders
    cdef list failed
    cpdef Meeting meeting(self, Channel channel, number)
    cpdef Meeting join(self, Part part, entry)
    cpdef enter(self, Meeting meeting, seat, entry)
    cpdef list close(self, Meeting meeting)
    cdef bint excuse_departed(self, Meeting meeting, only) except -1
    cdef dismiss(self, Meeting meeting)
