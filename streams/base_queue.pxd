from millstream.streams.context cimport BaseStream
from millstream.streams.engine.gate cimport Gate
from millstream.streams.engine.node cimport Node, Outcome
from millstream.streams.engine.roles cimport Executor, still_needed
from millstream.streams.engine.work cimport Work

cdef class BaseQueue(BaseStream):
    cdef readonly Gate _gate
    cdef Executor _executor
    cdef public object _waits
    cdef readonly list _nodes
    cdef Py_ssize_t _crowd
    cdef readonly long long _heaviest

    cpdef Node _enqueue(self, Work work, site, after, Outcome outcome)
    cpdef Node _submit_alone(self, Work work, site, after, Outcome outcome, bint gated)
