cimport cython

from millstream.base cimport native
from millstream.streams.engine.node cimport Backlog, Lane, Node

cdef object _append, _popleft, ISSUED, QUEUED, RUNNING, SUCCEEDED
cdef dict TRANSITIONS

@cython.final
cdef class Ledger:
    cdef dict busy, setbacks
    cdef long long submitted, unfinished, succeeded, _epoch
    cdef bint closing
    cdef object _frontier

    @cython.locals(lane=Lane, backlog=Backlog)
    cdef append(self, Node node)
    @cython.locals(lane=Lane, dep=Node, deps=list)
    cdef Node dependency(self, Node node)
    cdef open_hold(self, Node node)
    cdef bint follow(self, Node dep, Lane lane) except -1
    cdef bint unblock(self, Lane lane, blocker) except -1
    cdef start(self, Node node, unsigned long runner)
    cdef drop(self, Node node, failure)
    cdef bint suspend(self, Node node) except -1
    cdef bint resolve(self, Node node, tuple verdict, unsigned long runner) except -1
    cdef issue(self, Node node)
    @cython.locals(lane=Lane, backlog=Backlog, was_issued=bint)
    cdef bint retire(self, Node node) except -1
    @cython.locals(lane=Lane, heir=Lane, blocker=Node, node=Node, runner=cython.ulong)
    cdef Node start_heir(self, Node ended, bint has_more, bint watched)
    @cython.locals(node=Node)
    cdef Node start_if_ready(self, Lane lane, unsigned long runner, executor)
    @cython.locals(lane=Lane, each=Lane, task=Node)
    cdef repair(self, Node node)
    @cython.locals(lane=Lane)
    cdef list _counted(self)
    @cython.locals(lane=Lane)
    cdef _pop(self, Node node)
    cdef _mark_busy(self, Lane lane, Node node)
    cdef _mark_idle(self, Lane lane)

cdef _move(Node node, state)
