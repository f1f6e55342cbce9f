from millstream.memory.core cimport Owner
from millstream.streams.engine.core cimport Lane, Node, Outcome, Roster, Scheduler

cdef class BaseStream

cdef class BaseContext(Owner):
    cdef public Scheduler engine
    cdef public BaseStream default_stream
    cdef public object sink
    cdef object known_plans  # A subclass's `plans`, once a launch has asked for them.
    cpdef BaseStream current_stream(self)
    cdef int admit(
        self, Node node, Lane lane, site, after, Outcome outcome, BaseStream stream
    ) except -1

cdef class BaseStream:
    cdef readonly BaseContext context
    cdef readonly Lane lane
    cdef readonly Roster roster
    cdef readonly long long heaviest
    cdef public object reuse_strand, remote
    cdef public tuple waits
    cdef int push(self, Node node, site, after, Outcome outcome) except -1

cpdef Outcome new_task()
cdef void set_running(Node node) except *
