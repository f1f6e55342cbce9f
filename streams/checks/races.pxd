cimport cython

from millstream.memory.history cimport Region, Storage
from millstream.streams.checks.happens_before cimport (
    HappensBefore, Order, is_ordered, is_seen, order_of, see
)
from millstream.streams.engine.node cimport Lane, Node
from millstream.streams.engine.work cimport Work

cdef class RaceChecker(HappensBefore):
    cdef object _exempt, _hidden
    cdef dict _displaced

    @cython.locals(node=Node)
    cpdef objection(self, Work work, Lane lane, site, earlier, after)
    @cython.locals(order=Order)
    cpdef submitted(self, Node node, Work work, earlier, after)

cpdef observe(Node node)
@cython.locals(region=Region)
cdef list _displaced(Work work, Lane lane)
