cimport cython

from millstream.base cimport native
from millstream.base.locks cimport inside
from millstream.memory.history cimport conflicts, record
from millstream.streams.engine.ledger cimport Ledger
from millstream.streams.engine.node cimport Backlog, Lane, Node, Outcome, new_lane, new_node
from millstream.streams.engine.roles cimport Executor, Observer, Owner
from millstream.streams.engine.runner cimport Runner
from millstream.streams.engine.work cimport Work

cdef object current_owner, _SPOT, _LOOP, DROPPED, SUCCEEDED

cdef class Engine(Runner):
    cdef readonly Owner root
    cdef readonly object origin
    cdef long long _born, _max_tasks
    cdef object _host_track
    cdef Backlog _host_backlog

    cpdef Lane lane(self, track, priority, Backlog backlog, gate=*, Executor executor=*)
    cpdef Owner owner(self, Owner scope)
    @cython.locals(source=Outcome)
    cpdef Node submit(self, Work work, Lane lane, site, after=*, Outcome outcome=*)
    cpdef assist(self, Node task, Work work)
    @cython.locals(observer=Observer, is_first=bint, here=bint, at_once=bint)
    cpdef _admit(self, Node node, Work work, after, bint refusable)
    @cython.locals(observer=Observer)
    cpdef _objection(self, Work work, Lane lane, site, earlier, after)
    cdef bint _suits_loop(self, Node node) except -1
    cpdef resolve(self, Node node, result=*, error=*)
    cpdef bint _drop(self, Node node, failure) except -1
    @cython.locals(me=cython.ulong)
    cdef _recover(self, Node node, bint promised)
    cdef _resume(self, Node node, bint promised)
    @cython.locals(observer=Observer)
    cpdef bint is_remembered(self, Node node) except -1

@cython.locals(dep=Node, found=list)
cdef list _unfinished(earlier, after)
cpdef _tie(Node hold, Node task)
cpdef _open_hold(Ledger ledger, Node node)
