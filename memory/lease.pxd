cimport cython

from millstream.memory.history cimport Storage

cdef class Lease:
    cdef public object owner, block, base, aliases
    cdef readonly Storage storage
    cdef public bint settled
    cdef object _returns

    cpdef watch(self)
    @cython.locals(heir=Lease)
    cdef Lease successor(self, owner, block)
