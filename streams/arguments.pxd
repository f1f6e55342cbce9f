cimport cython

from millstream.memory.aliases cimport Aliases
from millstream.memory.elements cimport Elements
from millstream.streams.containers cimport substitute, weigh
from millstream.streams.context cimport BaseStream
from millstream.streams.engine.node cimport Outcome
from millstream.streams.operands cimport Operands

cdef frozenset ATOMS

@cython.final
cdef class _BufferSlot:
    cdef Aliases aliases
    cdef object alias, array, host, pending
    cdef bint is_copy, writable

@cython.final
cdef class Arguments:
    cdef readonly object reads, writes, inputs, layouts, nbytes
    cdef object _allocator
    cdef Operands _operands
    cdef tuple _args
    cdef dict _kwargs, _seen
    cdef list _slots, _written

    cpdef call(self, function, tuple first)
    cpdef tuple fill(self)
    cpdef list written(self)
    @cython.locals(slot=_BufferSlot)
    cpdef close(self, result)
    cpdef release(self)
    cdef _take_in(self, Operands operands)
    cdef _take(self, value)
    @cython.locals(buffer=Elements, writable=bint)
    cpdef _capture(self, value)
    cpdef _fill(self, value)
    cdef _lend(self, _BufferSlot slot)
    @cython.locals(other=_BufferSlot)
    cdef bint _is_entangled(self, _BufferSlot slot) except -1
