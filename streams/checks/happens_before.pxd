cimport cython

from millstream.streams.engine.node cimport Lane, Node
from millstream.streams.engine.roles cimport Observer

cdef class HappensBefore

@cython.final
cdef class Order:
    cdef object __weakref__
    cdef readonly HappensBefore device
    cdef readonly object unobserved
    cdef long long observed, unobserved_bytes
    cdef list waits
    cdef dict short_cuts

    cdef bint has_seen(self, long long task_id) except -1
    cdef remember(self, Node node)
    @cython.locals(node=Node)
    cdef forget(self, long long task_id)

cdef class HappensBefore(Observer):
    cdef readonly bint checked
    cdef long long observed
    cdef list _waiting
    cdef set crossing
    cdef Py_ssize_t _crowd

    cdef Order order(self, Lane lane)
    @cython.locals(other=Node, theirs=Order)
    cdef link(self, Order order, waiter, after)
    @cython.locals(order=Order)
    cdef list _sweep(self)

cpdef Order order_of(Lane lane)
cpdef bint is_seen(Node node) except -1
cpdef see(Lane lane, task_id)
@cython.locals(order=Order)
cpdef see_backlog_below(Lane lane, tasks, nbytes)
cdef _see(Order order, long long task_id)
@cython.locals(goal=Order, order=Order, parent=Order)
cpdef bint is_ordered(Node task, Lane lane, after) except -1
cpdef bint follows(Node later, Node task) except -1
cdef bint _leads_to(Order goal, goal_id, Order order, reach) except -1
