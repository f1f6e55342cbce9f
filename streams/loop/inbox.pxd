cdef object _append, _popleft

cdef class Inbox:
    cdef readonly object inbox
    cdef readonly bint draining, _woken

    cdef add(self, function, tuple args)
    cpdef ring(self)
