cimport cython

from millstream.kernels.collectives.membership cimport Membership
from millstream.kernels.collectives.transport cimport Channel, Ticket
from millstream.kernels.collectives.work cimport CollectivePlan, CollectiveWork
from millstream.memory.elements cimport Elements
from millstream.streams.context cimport BaseStream, DeviceContext
from millstream.streams.engine.node cimport Node, Outcome

cdef object Buffer, Task

cdef class Operation:
    cdef readonly Membership _membership
    cdef Channel _channel
    cdef object _seat
    cdef dict _plans

    cpdef _take(self, dict keywords, list tickets)

@cython.final
cdef class Participation:
    cdef readonly Operation collective
    cdef readonly dict keywords
    cdef object _stream, _site
    cdef tuple _args

    @cython.locals(context=DeviceContext, plans=dict, plan=CollectivePlan)
    cdef _submit(self, list tickets)
    @cython.locals(stream=BaseStream, membership=Membership, work=CollectiveWork, ticket=Ticket)
    @cython.locals(outs=list, read=list, written=list, targets=list, outcome=Outcome)
    cdef _launch(self, CollectivePlan plan, list tickets, list operands, list given, counts, intake)

cdef list _regions(list buffers)
cdef list _sources(list buffers, CollectivePlan plan)
@cython.locals(key=tuple, operand=Elements, out=Elements)
cdef _plain_key(context, stream, tuple args, dict keywords)
cdef bint _is_plain(value, context) except -1
