cimport cython

from millstream.memory.elements cimport Elements
from millstream.memory.history cimport Region, Subregion

@cython.final
cdef class Dependents:
    cdef object _device
    cdef list _elements, _undecided, _mirrors
    cdef readonly bint any

@cython.locals(own=Region, region=Region)
cpdef bint touches_any(writes, Elements buffer) except -1
