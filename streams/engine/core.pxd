cimport cython
from cpython.object cimport PyObject

from millstream.memory.core cimport Strand, User
from millstream.streams.loop.inbox cimport Inbox

cdef enum Stage:  # The values of `work.State`.
    QUEUED = 1
    DROPPED, RUNNING, SUSPENDED, ISSUED, SUCCEEDED, FAILED, SKIPPED, CANCELLED, DISCARDED

cdef enum:
    NO_TIME = -1

cdef struct Tally:  # Of a lane's tasks.
    long long succeeded, failed, cancelled
    long long dropped  # Those that have been cancelled, and are still in the lane.
    double wait_ns, run_ns

cdef class Node
cdef class Lane
cdef class Scheduler
cdef class Executor
cdef class Owner

cdef class Outcome:
    cdef readonly Node node
    cdef readonly object value, failure
    cdef object outputs
    cdef Outcome inner
    cdef object __weakref__
    cdef Outcome with_outputs(self, kind, out)

@cython.final
cdef class Gate:
    cdef readonly Py_ssize_t capacity
    cdef dict holding
    cdef Node waiters
    cdef bint admit(self, Node node) noexcept
    cdef Node release(self, Node node)

cdef class Node(User):
    # These never change once it is submitted.
    cdef readonly Lane lane
    cdef readonly Owner owner
    cdef public Executor executor
    cdef readonly object site, kind, placement
    cdef readonly tuple gates
    cdef readonly long long nbytes, priority
    cdef readonly bint is_marker, counted
    cdef public bint exempt
    cdef object first_label

    # These change under the mutex.
    cdef Stage stage
    cdef readonly tuple reads, writes, inputs
    cdef readonly unsigned long runner
    cdef readonly bint issuable, cancel_requested
    cdef bint in_lane
    cdef object strategy  # A `Work`, unless a subclass does the running.
    cdef Outcome receiver
    cdef list deps
    cdef Py_ssize_t pending  # The deps from this place on are known to have ended.
    cdef tuple verdict  # The result and the error that it was resolved with.
    cdef Node previous, next, next_dependent  # In its lane.
    cdef object blocker  # The task or gate in whose line it is.
    cdef Node ahead, behind  # In that line, which is a ring.
    cdef Node waiters  # The first of its own line.
    cdef readonly dict callbacks  # Only the loop's thread changes what is in it.

    # These belong to the thread that has it in hand.
    cdef object context
    cdef readonly object failure, detail
    cdef public object notes
    cdef Stage bound_for
    cdef bint is_excused  # Whether its failure is a cancellation, perhaps of another task.
    cdef public bint timed
    cdef long long submitted
    cdef public long long started
    cdef readonly long long ended

    cdef run(self)
    cdef void release(self) noexcept
    cdef describe(self)
    cpdef call(self)
    cpdef bint is_over(self, bint or_dropped) noexcept
    cpdef watch(self, callback, bint or_dropped=*)
    cpdef fire(self)
    cdef bint is_dropped(self) noexcept
    cdef bint has_turn(self) noexcept
    cdef bint may_skip(self) except -1
    cdef Node dependency(self)
    cdef void wait_at(self, blocker) noexcept
    cdef bint can_start(self) noexcept

cdef Node node_for(work)

@cython.final
cdef class Lane(Strand):
    cdef readonly Scheduler engine
    cdef readonly Executor executor
    cdef readonly object track, fork
    cdef readonly long long priority
    cdef readonly bint serial
    cdef readonly Gate slots
    cdef readonly list watchers
    cdef public long long max_pending
    cdef tuple own_gates

    # These change under the mutex.
    cdef readonly long long tasks, nbytes
    cdef Tally tally
    cdef long long latest  # The id of the last task that it was given.
    cdef Node oldest, newest, turn, first_dependent, last_dependent
    cdef Lane earlier, later  # Among its engine's busy lanes.

    cdef bint is_full(self) noexcept
    cdef void append(self, Node node) noexcept
    cdef void count(self, Node node) noexcept
    cdef void pass_turn(self, Node node) noexcept
    cdef void remove(self, Node node) noexcept
    cdef void leave_busy(self) noexcept

cdef class Roster:
    cdef public list nodes
    cdef Py_ssize_t sweep_at
    cpdef enlist(self, Node node)

cdef class Owner(Roster):
    cdef public long long id
    cdef public unsigned long thread
    cdef public Owner parent
    cdef public dict awaited

cdef class Observer:
    cpdef objection(self, Node node, list earlier, after)
    cpdef submitted(self, Node node, list earlier, after)
    cpdef ended(self, Node node)
    cpdef seen(self, Node node)
    cpdef bint remembers(self, Node node) except -1

cdef class Executor:
    cdef readonly object clock
    cdef readonly bint shares_loop, asynchronous, wraps_work, has_threads, closed
    cdef readonly Py_ssize_t width
    cdef public Scheduler engine
    cpdef wake(self, Node node)

cdef class Scheduler:
    cdef readonly Executor executor
    cdef readonly Inbox bridge
    cdef readonly Owner root
    cdef readonly Lane host_lane
    cdef readonly list observers
    cdef readonly bint debug
    cdef public unsigned long home, submitter
    cdef public bint is_open, halted, abandoned, closing, traced
    cdef public bint in_any_scope, takes_any_thread
    cdef readonly object fault
    cdef long long born, max_tasks
    cdef int quick_waits, queued_small, vain_offers  # These four are for `handover.pxi`.
    cdef bint gil_is_offered

    # These change under the mutex.
    cdef Lane last_busy
    cdef long long unfinished_count
    cdef long long endings[11]  # How many tasks have come to each stage.

    cdef long long read_clock(self) noexcept
    cpdef Owner owner(self, Owner scope)
    cdef int check_submitter(self) except -1
    cdef bint is_quiet(self) noexcept
    cdef int prepare(self, Node node, Lane lane, site) except -1
    cdef int admit(self, Node node, Lane lane, site, after, Outcome outcome) except -1
    cdef int link(self, Node node, after, bint refusable) except -1
    cdef void set_going(self, Node node) noexcept
    cdef void wake_task(self, Node node) noexcept
    cdef bint suits_loop(self, Node node) noexcept
    cdef bint proceed(self, Node node, bint take) noexcept
    cdef Node perform(self, Node node, bint issue, int place)
    cdef Node settle(self, Node node)
    cdef Node succeed(self, Node node, result, bint issue)
    cdef Node mark_issued(self, Node node)
    cdef Node finish(self, Node node)
    cdef Node pass_on(self, Node node, Node successor)
    cdef Node keep_one(self, Node kept, Node candidate)

cdef void let_catch_up(Scheduler engine, Lane lane) noexcept

cdef class Wait:
    cdef Node node
    cdef Inbox bridge
    cdef object callback
    cdef bint or_dropped, takes_outcome, shielded
    cdef long long began, traced_since
    cdef dict awaited
    cdef begin(self)
