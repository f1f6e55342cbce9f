cimport cython

from millstream.streams.context cimport BaseStream, DeviceContext

@cython.final
cdef class Operands:
    cdef readonly BaseStream stream
    cdef readonly object site
    cdef readonly list inputs
    cdef list _uploads

    @cython.locals(context=DeviceContext)
    cpdef buffer(self, value, role)
    cpdef lent(self, value, role)
