from millstream.base cimport native

cdef class Admission:
    cdef readonly bint is_open, stranded, forsaken
    cdef unsigned long _home, _submitter
    cdef object _pid, _admits, _why_closed

    cpdef check_thread(self)
    cpdef check_open(self)
