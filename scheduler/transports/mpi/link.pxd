cimport cython

from millstream.scheduler.transports.remote.link cimport Link

cdef class MpiLink(Link):
    cdef public bint in_use
    cdef object _mpi, _comm, _connecting, _status, _probe, _test_all
    cdef list _stranded, _sending
    cdef dict _receiving

    cpdef bint busy(self) except -1
    cpdef _transmit(self, data, peer)
    cpdef list _arrivals(self)
