cimport cython

from millstream.memory.history cimport Region, Storage
from millstream.memory.lease cimport Lease
from millstream.memory.views cimport plain_key

cdef class Elements:
    cdef object __weakref__
    cdef public Lease _lease
    cdef readonly object _layout, _offset, _array
    cdef readonly Region _region
    cdef tuple _regions
    cdef public object _pending, _read_only
    cdef public bint _scalar
    cdef object _was_pending

    cdef _place_at(self, Lease lease, layout, offset, Region region, array)
    cpdef _owner(self)
    cpdef _check(self, owner, bint write=*)
    cpdef _op(self, name)
    cpdef bint _is(self, Elements other) except -1
    @cython.locals(lease=Lease, region=Region, view=Elements)
    cpdef _at(self, layout, offset)
    @cython.locals(storage=Storage)
    cpdef Region _region_of(self, layout, offset, allocated)
