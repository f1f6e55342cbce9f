cimport cython

from millstream.streams.engine.node cimport Node

cdef object DynamicOutput
cdef Py_ssize_t _SMALL_BYTES, _SMALL_TOTAL_BYTES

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
    cdef object _allocator
    cdef bint _is_numpy

    cpdef read(self, array, bint private)
    cpdef room(self, array, layout, list staged)

@cython.final
cdef class Part:
    cdef readonly Ticket ticket
    cdef readonly Node node
    cdef readonly Staging staging
    cdef readonly object call, site, inputs
    cdef readonly bint over
    cdef public object joined
    cdef public bint stranded
    cdef object _done, _outs
    cdef list _staged

    cpdef list outputs(self, tuple layouts)
    cpdef finish(self, error=*)

cpdef bint is_small(call, Py_ssize_t size) except -1
