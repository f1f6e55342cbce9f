cimport cython

from millstream.base.locks cimport Lock, inside
from millstream.memory.history cimport Storage
from millstream.memory.lease cimport Lease

cdef class Pool:
    cdef readonly object allocator, limit, _free
    cdef readonly dict _bins
    cdef object _owner, _after, _origin, _now, _thread, _returns, _parked
    cdef object _in_use, _reserved, _peak
    cdef Lock _lock
    cdef set _live
    cdef list _returned_parts, _withheld

    cpdef Lease allocate(self, layout, lane, site, bint wait=*)
    @cython.locals(freed=Lease, lease=Lease)
    cpdef Lease reallocate(self, layout, lane, site)
    cpdef _provide(self, Lease lease, layout, lane, site, bint wait)
    cpdef _take(self, Lease lease, layout, lane, site, waits)
    cdef _assign(self, Lease lease, block, layout)
    cdef _take_binned(self, lane, size)
    cdef _count(self, change)
    @cython.locals(lease=Lease)
    cpdef _collect_returns(self)
    cdef _collect(self, Lease lease)
    cdef _bin(self, block, users)

cdef list _users_of(block, base, Storage storage)
