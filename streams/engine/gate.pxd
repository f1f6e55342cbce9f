cimport cython

from millstream.base.locks cimport Lock

@cython.final
cdef class Gate:
    cdef readonly object capacity
    cdef readonly set holders
    cdef object _waiting
    cdef Lock _lock

    cpdef enter(self, node)
    cpdef leave(self, node)

cpdef _enter(Gate gate, node)
cpdef _leave(Gate gate, node)
