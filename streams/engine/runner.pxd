cimport cython

from millstream.base cimport native
from millstream.base.locks cimport Lock
from millstream.streams.engine.admission cimport Admission
from millstream.streams.engine.gate cimport Gate
from millstream.streams.engine.ledger cimport Ledger
from millstream.streams.engine.node cimport Lane, Node
from millstream.streams.engine.roles cimport Executor, Observer
from millstream.streams.engine.work cimport Work
from millstream.streams.loop.inbox cimport Inbox

cdef object _run_in, PENDING, QUEUED, SUCCEEDED
cdef long long NOT_YET

cdef class Runner(Admission):
    cdef readonly Executor executor
    cdef readonly Inbox bridge
    cdef object _clock
    cdef readonly bint debug
    cdef Lock _lock
    cdef Ledger _ledger
    cdef list _observers
    cdef bint _troubled
    cdef object _fault

    cpdef long long now(self) except? -1
    @cython.locals(lane=Lane)
    cpdef wake(self, lanes)
    @cython.locals(executor=Executor)
    cpdef wake_lane(self, Lane lane)
    cpdef Node begin(self, Lane lane, executor=*)
    cpdef execute(self, Node node, bint issue=*, long long until=*)
    cpdef call(self, Node node)
    cpdef complete(self, Node node, error=*, long long ended=*)
    cpdef restart_clock(self, Node node, long long started)

    @cython.locals(node=Node, observer=Observer, vetted=bint, doubtful=bint)
    cdef Node _proceed(self, Lane lane, unsigned long runner, executor=*)
    @cython.locals(other=Runner, gate=Gate, dep=Node)
    cdef bint _waits_at(self, Node node, blocker) except -1
    cdef _execute(self, Node node, bint issue, bint on_loop, long long until)
    cdef bint _skip(self, Node node) except -1
    cdef _issue(self, Node node)
    cdef _settle(self, Node node)
    cdef _conclude(self, Node node, failure, ending)
    cdef _publish(self, Node node)
    @cython.locals(observer=Observer, has_more=bint, runner=cython.ulong, work=Work, watchers=list)
    cdef _finish(self, Node node, long long until)
    @cython.locals(gate=Gate, heir=Node)
    cdef list _announce(self, Node node, bint has_more)
    @cython.locals(lane=Lane, other=Runner)
    cdef list _unblocked(self, list lanes, blocker)

@cython.locals(gate=Gate)
cdef _gate_ahead(Node node)
cpdef _follow(Ledger ledger, Node dep, Lane lane)
cpdef _unblock(Ledger ledger, Lane lane, blocker)
