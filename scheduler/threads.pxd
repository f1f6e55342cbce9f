cimport cython

from millstream.base cimport native
from millstream.base.locks cimport Lock
from millstream.streams.engine.engine cimport Engine
from millstream.streams.engine.node cimport Lane, Node
from millstream.streams.engine.roles cimport Executor

@cython.final
cdef class _Worker:
    cdef readonly object bell
    cdef public bint busy
    cdef long long slice_end

cdef class Threads(Executor):
    cdef Engine _engine
    cdef Lock _lock
    cdef Threads _parent
    cdef dict _apart
    cdef list _threads, _workers, _parked
    cdef object _limit
    cdef readonly long long _busy
    cdef long long _arrivals
    cdef bint _share_blas, _warned

    cpdef bint _enqueue(self, Lane lane, list recruits) except -1
    cdef _rouse_one(self)
    cpdef bint _outranks(self, Lane lane, bint expired) except -1
    cpdef Lane _next(self, _Worker worker)
    cdef _work(self, _Worker worker, Lane lane, share)
    @cython.locals(engine=Engine, node=Node, expired=bint)
    cdef _drive(self, _Worker worker, Lane lane, share)
    cdef Node _go_on(self, Lane lane, bint expired)
    cdef _end_slice(self, _Worker worker, share, bint has_more)
