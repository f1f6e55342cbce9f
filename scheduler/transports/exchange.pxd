cimport cython

from millstream.kernels.collectives.transport cimport Part
from millstream.scheduler.transports.meetings cimport Meeting

@cython.final
cdef class Exchange:
    cdef readonly list parts
    cdef readonly bint shared
    cdef readonly object nbytes
    cdef list _calls, _inputs, _errors
    cdef dict _outputs

    cpdef move(self)
    cpdef finish(self)
    cpdef finish_part(self, Part part)
    cpdef carry(self)

@cython.locals(part=Part, outputs=dict)
cpdef prepare(Meeting meeting, list parts)
