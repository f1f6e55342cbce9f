cimport cython

cdef object _CLOSED, _ndarray

@cython.final
cdef class Aliases:
    cdef set _members
    cdef list _views

    cpdef tuple add(self, array)
    cpdef bint remain(self) except -1
