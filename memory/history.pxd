cimport cython

cdef class ViewHistory

cdef class Region:
    cdef readonly object writer
    cdef object _writer_lane
    cdef readonly dict readers
    cdef public object array
    cdef readonly list marks
    cdef readonly ViewHistory views
    cdef Py_ssize_t _crowd

    cpdef list own_accesses(self)
    cdef bint _has_conflicts(self, lane, bint writing) except -1
    cdef _forget(self)
    cdef _add_conflicts(self, lane, bint writing, list found)

@cython.final
cdef class Storage(Region):
    cdef public object layout
    cdef readonly object holds
    cdef public bint shared

    cpdef Region region(self, layout, offset)
    cpdef list unfinished(self, where=*)
    cdef list renew(self, lane)
    cpdef dissolve(self)

@cython.final
cdef class Subregion(Region):
    cdef readonly object layout, offset
    cdef readonly bint is_empty
    cdef object _footprint

@cython.final
cdef class ViewHistory:
    cdef readonly Storage storage
    cdef dict _known
    cdef list _few
    cdef object _index

    cdef Subregion region(self, layout, offset)
    @cython.locals(other=Subregion, each=Region)
    cdef add_conflicts(self, lane, Region region, bint writing, list found)
    cdef note(self, user, lane, region)
    @cython.locals(region=Subregion)
    cdef clear(self)
    cdef _take_up(self, Subregion region)

@cython.locals(region=Region)
cpdef list conflicts(lane, reads, writes)
@cython.locals(region=Region)
cpdef record(user, lane, reads, writes)
