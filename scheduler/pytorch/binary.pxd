cimport cython

@cython.final
cdef class Binary:
    cdef object _function, _update
    cdef long long _x_size, _y_size, _out_size
    cdef bint _x_alike, _y_alike

cpdef bint overlaps(long long distance, long long size, long long out_size, bint alike) noexcept
