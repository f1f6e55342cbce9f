cimport cython

from millstream.base cimport native
from millstream.streams.engine.engine cimport Engine
from millstream.streams.engine.node cimport Node
from millstream.streams.engine.roles cimport Observer
from millstream.streams.engine.work cimport Work

cdef list _logs
cdef long long NOT_YET

cpdef long long await_begins(Engine engine) except? -2
cpdef await_ends(Engine engine, long long began)

@cython.final
cdef class TaskRecord:
    cdef readonly Node _node
    cdef readonly long long submitted
    cdef readonly object span
    cdef public object causes

cdef class Tracer(Observer):
    cdef Engine _engine
    cdef list _first_steps

    @cython.locals(record=TaskRecord)
    cpdef submitted(self, Node node, Work work, earlier, after)

@cython.locals(dep=Node)
cdef _causes(Node node, earlier, after)
