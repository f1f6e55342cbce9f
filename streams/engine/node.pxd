cimport cython

from millstream.base cimport native
from millstream.base.locks cimport Lock
from millstream.streams.engine.work cimport Work

cdef object _ids, _KERNEL, _FIRST_MARKER
cdef class Lane
cdef class Outcome

# Fields are read-only to Python, so compiled, nothing outside the engine can assign one.

@cython.final
cdef class Node:
    cdef object __weakref__
    cdef readonly long long id, nbytes, started, ended
    cdef readonly Lane lane
    cdef readonly object site, owner, kind, placement, state, context, failure, ending, detail, gates
    cdef readonly object executor
    cdef readonly bint is_marker, counted, issuable, doubtful, cancel_requested, timed
    cdef readonly list deps
    cdef readonly dict callbacks
    cdef readonly Outcome outcome
    cdef list waiters
    cdef tuple verdict
    cdef readonly Work _work
    cdef object _label, _relabelled

    cpdef bint is_over(self, bint or_dropped) except -1
    cpdef watch(self, callback, bint or_dropped=*)
    cpdef unwatch(self, callback)
    cpdef time(self)

@cython.final
cdef class Outcome:
    cdef readonly Node node
    cdef readonly object result
    cdef public object failure

@cython.final
cdef class Backlog:
    cdef readonly long long tasks, nbytes
    cdef readonly list watchers

@cython.final
cdef class Lane:
    cdef object __weakref__
    cdef readonly object engine, executor, track, priority, gate, flying
    cdef public object fork
    cdef readonly Lock lock
    cdef readonly Backlog backlog
    cdef readonly unsigned long runner
    cdef readonly object queue, dependents
    cdef readonly long long since, epoch
    cdef object blocker
    cdef dict _annex

    cpdef annexed(self, key)
    cpdef Node first(self)
    @cython.locals(node=Node)
    cpdef next_executor(self)

@cython.locals(node=Node)
cpdef Node new_node(Work work, Lane lane, site, owner)
@cython.locals(lane=Lane)
cpdef Lane new_lane(
    engine, Lock lock, track, priority, Backlog backlog, gate, executor, bint asynchronous
)
cpdef _watch(Node node, callback, bint or_dropped)
cpdef fire(Node node)
