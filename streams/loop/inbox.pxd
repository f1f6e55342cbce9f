cdef class Inbox:
    cdef readonly object calls
    cdef readonly bint draining, woken
    cdef list resumable

    cdef void add(self, call) noexcept
    cdef void ring(self) noexcept
    cpdef drain(self)
    cdef int make_calls(self) except -1
