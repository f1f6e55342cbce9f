cimport cython

from millstream.base cimport native
from millstream.memory.pool cimport Pool
from millstream.streams.dependents cimport Dependents
from millstream.streams.engine.engine cimport Engine
from millstream.streams.engine.node cimport Lane, Node, Outcome
from millstream.streams.engine.work cimport Work

cdef class BaseStream

cdef class DeviceContext:
    cdef readonly object device, allocator, ops, entrance, before_close
    cdef readonly Engine engine
    cdef public Pool pool
    cdef public BaseStream default_stream
    cdef public object order, sink
    cdef public Dependents dependents

    cpdef check_thread(self)
    @cython.locals(stream=BaseStream)
    cpdef BaseStream current_stream(self)
    cpdef allocate(self, layout, lane, site)
    cpdef Node submit(self, Work work, Lane lane, site, after, Outcome outcome, stream=*)

cdef class BaseStream:
    cdef readonly DeviceContext _context
    cdef readonly Lane _lane
    cdef public Lane _reuse_lane
    cdef public object _remote

    cpdef _put(self, Work work, site, out=*, after=*)
    cpdef Node _enqueue(self, Work work, site, after, Outcome outcome)
