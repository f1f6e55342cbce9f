cimport cython

from millstream.streams.engine.node cimport Lane, Node
from millstream.streams.engine.work cimport Work

cdef class Owner:
    cdef public long long id
    cdef public Owner parent
    cdef public list nodes
    cdef public dict awaited
    cdef Py_ssize_t _crowd

    cpdef enlist(self, Node node)

@cython.locals(each=Node)
cpdef list still_needed(list nodes)

cdef class Executor:
    cdef readonly bint shares_loop, asynchronous, wraps_work
    cdef public bint closed
    cdef readonly object clock
    cdef readonly list ready
    cdef readonly long width

    cpdef wake(self, Lane lane)
    cpdef run(self, Node node)

cdef class Observer:
    cpdef objection(self, Work work, Lane lane, site, earlier, after)
    cpdef submitted(self, Node node, Work work, earlier, after)
    cpdef ended(self, Node node)
    cpdef blocked(self, Lane lane)
    cpdef bint remembers(self, Node node) except -1
