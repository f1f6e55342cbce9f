cimport cython

from millstream.kernels.collectives.membership cimport Membership
from millstream.kernels.collectives.transport cimport Part, Staging, Ticket
from millstream.streams.engine.engine cimport Engine
from millstream.streams.engine.node cimport Node
from millstream.streams.engine.work cimport Work

cdef object _COLLECTIVE

@cython.final
cdef class CollectivePlan:
    cdef readonly object roles, calls, count, label, aliased, placement
    cdef readonly bint sends, receives, several, prompt

@cython.final
cdef class CollectiveWork(Work):
    cdef object loan, _counts
    cdef bint _lent
    cdef list _tickets, _parts, _operands, _outs
    cdef CollectivePlan _plan
    cdef Membership _membership
    cdef dict _ended

    @cython.locals(plan=CollectivePlan, staging=Staging, ticket=Ticket, index=Py_ssize_t)
    @cython.locals(parts=list, sent=list, operands=list, position=Py_ssize_t)
    cdef list _prepare(self, Node node)
    @cython.locals(node=Node)
    cpdef _part_done(self, Part part, error)
    @cython.locals(engine=Engine)
    cdef _ticket_over(self, Ticket ticket, Node node, error)
    cdef _end_loan(self)
