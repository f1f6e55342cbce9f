cimport cython

from millstream.kernels.loops.machine cimport Recipe
from millstream.memory.core cimport Layout

@cython.final
cdef class Binding:
    cdef readonly str name
    cdef readonly object call, placement, check, by_block
    cdef readonly Recipe recipe
    cdef public object family
    cdef readonly tuple outputs, scratch, cleans, gates
    cdef readonly bint several, simple, by_position, built_in, on_host, is_shared
    cdef readonly long long nbytes, weight
    cdef readonly int threads
    cdef bint alone, backed_off, has_eager_recipe
    cdef object known_label

    # The rest is the cache's.
    cdef public object key, tie
    cdef public tuple needs
    cdef public long long kept_bytes, last_use
    cdef Py_ssize_t place  # Among its recent ones.
    cdef object __weakref__

    cdef int weigh(self, forms, Py_ssize_t first) except -1
    cdef Binding fitted(self, tuple key)
