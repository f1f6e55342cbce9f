cimport cython

from millstream.streams.engine.core cimport Node

@cython.final
cdef class Channel:
    cdef readonly str key, group
    cdef readonly tuple members
    cdef readonly bint paired

@cython.final
cdef class Ticket:
    cdef readonly Channel channel
    cdef readonly object number, seat
    cdef public bint used

cdef class Staging:
    cdef public bint on_host
    cdef readonly object allocator
    cdef bint is_numpy
    cpdef read(self, array, bint private)
    cpdef room(self, array, layout, list staged)

cdef class Posting

@cython.final
cdef class Part:
    cdef readonly Ticket ticket
    cdef readonly Node node
    cdef readonly Staging staging
    cdef readonly object call, site, inputs
    cdef readonly bint over
    cdef public object joined
    cdef public bint halted
    cdef Posting work
    cdef object outs
    cdef list staged
    cpdef list outputs(self, layouts)
    cpdef finish(self, error=*)

cdef class Posting:
    cdef public object label, kind, placement, nbytes, reads, writes, inputs
    cdef object membership, plan, loan, counts
    cdef bint is_lent  # Whether it is for this task to end the loan.
    cdef list tickets, parts, operands, outs
    cdef dict ended
    cdef list prepare(self, Node node)
    cdef part_done(self, Part part, error)
    cdef ticket_over(self, Ticket ticket, Node node, error)
    cdef end_loan(self)
