cimport cython

from millstream.memory.elements cimport Elements
from millstream.streams.context cimport BaseStream
from millstream.streams.engine.node cimport Outcome
from millstream.streams.operands cimport Operands

cdef frozenset ATOMS, _LEAVES

@cython.final
cdef class _BufferSlot:
    cdef object array, pending
    cdef bint writable

@cython.final
cdef class Arguments:
    cdef readonly object reads, writes, inputs, layouts, nbytes
    cdef object _allocator
    cdef Operands _operands
    cdef tuple _args
    cdef dict _kwargs
    cdef list _lent
    cdef bint _is_nested

    cpdef call(self, function, tuple first)
    cpdef close(self, result)
    cpdef release(self)
    cdef _take_in(self, Operands operands)
    @cython.locals(buffer=Elements, writable=bint)
    cpdef _capture(self, value)
    @cython.locals(slot=_BufferSlot)
    cpdef _fill(self, value)
