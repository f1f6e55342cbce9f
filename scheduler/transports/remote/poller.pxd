cimport cython

from millstream.kernels.collectives.transport cimport Part
from millstream.scheduler.transports.remote.transport cimport RemoteTransport

@cython.final
cdef class Poller:
    cdef readonly RemoteTransport transport
    cdef public bint ending
    cdef object _crossings, _labour, _on_error, _turn, _bell, _thread
    cdef bint _spins, _stopping

    @cython.locals(transport=RemoteTransport)
    cpdef lend_a_hand(self, Part part=*)
