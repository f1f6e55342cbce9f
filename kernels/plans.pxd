cimport cython

from millstream.base.locks cimport Lock
from millstream.kernels.families cimport family_of

cpdef bint takes_out_by_position(function) except -1
cdef bint _is_direct(function) except -1

@cython.final
cdef class Binding:
    cdef object __weakref__
    cdef readonly object label, call, placement, check, by_block, spread
    cdef readonly tuple outputs, scratch, cleans, gates
    cdef readonly bint several, built_in, on_host, as_defined, simple, by_position
    cdef object key, tie
    cdef long long last_use, nbytes

    cdef Binding _fitted(self, list operands, out)

cdef class PlanCache:
    cdef object __weakref__
    cdef dict _by_key, _families
    cdef Lock _lock
    cdef object _capacity, _ticks, _other_ticks, _misses, _by_age, _releases
    cdef object _most_bytes, _nbytes

    @cython.locals(binding=Binding)
    cpdef _find(self, key)
    @cython.locals(binding=Binding, like=Binding)
    cdef Binding _fit(self, key)
    cpdef _found_family(self, key, Binding binding)
    cpdef _stamp(self)
    cpdef _count_miss(self)
    cpdef _keep(self, key, Binding binding, objects, nbytes)
    cpdef _forget(self, Binding binding)
    cpdef _remove(self, Binding binding)
    cpdef _add(self, Binding binding)
    @cython.locals(binding=Binding)
    cpdef _evict(self, down_to)
