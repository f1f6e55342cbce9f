cdef class Work:
    cdef public object label, kind, placement, reads, writes, inputs, gates, executor
    cdef public long long nbytes
    cdef public bint exempt

    cdef declare(self, label, kind, placement, reads, writes)
    cpdef run(self, node)
    cpdef release(self)
    cpdef bint needs_peers(self) except -1
