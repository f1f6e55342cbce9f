cimport cython

from millstream.memory.aliases cimport Aliases, Lent
from millstream.memory.elements cimport Elements
from millstream.streams.containers cimport substitute, weigh
from millstream.streams.context cimport BaseStream
from millstream.streams.engine.node cimport Outcome
from millstream.streams.operands cimport Operands

cdef frozenset ATOMS

@cython.final
cdef class _BufferSlot:
    cdef Aliases aliases
    cdef object array, given, host, pending
    cdef bint writable

@cython.final
cdef class Arguments:
    cdef readonly object reads, writes, inputs, layouts, nbytes
    cdef object _allocator
    cdef Lent _lent
    cdef Operands _operands
    cdef tuple _args
    cdef dict _kwargs, _seen
    cdef list _slots, _written

    cpdef call(self, function, tuple first)
    cpdef tuple fill(self)
    cpdef list written(self)
    @cython.locals(slot=_BufferSlot, lent=Lent)
    cpdef close(self, result)
    cpdef release(self)
    cdef _take_in(self, Operands operands)
    cdef _take(self, value)
    @cython.locals(buffer=Elements, writable=bint)
    cpdef _capture(self, value)
    @cython.locals(slot=_BufferSlot)
    cpdef _fill(self, value)
    @cython.locals(slot=_BufferSlot, arrays=list, watches=list)
    cdef _lend(self, list slots)
