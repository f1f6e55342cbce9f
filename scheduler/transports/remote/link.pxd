cimport cython

cdef class Link:
    cdef readonly object name, rank, size, polled, block_bytes
    cdef readonly list peers, exited
    cdef public object run, on_news
    cdef readonly object _outbox
    cdef dict _finished
    cdef list _early
    cdef set _tags
    cdef int _last_tag

    cpdef bint busy(self) except -1
    cpdef _transmit(self, data, peer)
    cpdef list _arrivals(self)
    cpdef send(self, peers, message)
    cpdef flush(self)
    @cython.locals(arrived=list, current=list, arrival=tuple)
    cpdef list receive(self)
