cimport cython

from millstream.base cimport native
from millstream.streams.checks.races cimport observe
from millstream.streams.engine.engine cimport Engine
from millstream.streams.engine.node cimport Node
from millstream.streams.loop.inbox cimport Inbox
from millstream.streams.tracer cimport await_begins, await_ends

@cython.final
cdef class Waiter:
    cdef Node _node
    cdef bint _or_dropped, _takes_outcome
    cdef Inbox _bridge
    cdef object _flag
    cdef long long _began
    cdef dict _awaited

    @cython.locals(engine=Engine)
    cpdef begin(self, bint shield=*)
    cpdef end(self)
    cpdef catch_up(self)
