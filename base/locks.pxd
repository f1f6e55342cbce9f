cimport cython

from millstream.base cimport native

cdef object _local

cdef class Lock

@cython.final
cdef class _Thread:
    cdef unsigned long id
    cdef bint emptying
    cdef readonly Lock holding
    cdef readonly list inbox

@cython.locals(thread=_Thread)
cpdef bint inside() except -1

@cython.final
cdef class Lock:
    cdef object _latch, _mend
    cdef _Thread _holder

    @cython.locals(thread=_Thread)
    cpdef bint enter(self) except -1
    @cython.locals(thread=_Thread)
    cpdef acquire(self)
    @cython.locals(thread=_Thread)
    cpdef release(self)
    @cython.locals(thread=_Thread)
    cpdef apply(self, function, tuple args)
    cdef _read(self, _Thread thread, function, tuple args)
    cdef _wait(self, _Thread thread)
