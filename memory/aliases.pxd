cimport cython

cdef object _CLOSED

@cython.final
cdef class Aliases:
    cdef set _members

    cpdef add(self, base)
    cpdef bint remain(self) except -1

@cython.final
cdef class Lent:
    cdef object _allocator, _originals
    cdef dict _aliases, _copies
    cdef list arrays

    cpdef list take(self)
    cpdef write_back(self, position)
    cpdef bint is_shared(self, position) except -1

@cython.final
cdef class Lending:
    cdef object _call, _allocator, _watches, _written
