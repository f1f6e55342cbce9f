cimport cython

ctypedef int (*InnerLoop)(
    void *, char *const *, const Py_ssize_t *, const Py_ssize_t *, void *
) noexcept nogil

cdef struct Function:
    InnerLoop loop
    void *context
    void *data

@cython.final
cdef class Loop:
    cdef Function function
    cdef object capsule
    cdef readonly bint sets_errors

@cython.final
cdef class Direct:
    cdef Loop loop
    cdef object function
    cdef bytes name
    cdef Py_ssize_t length, last
    cdef Py_ssize_t sizes[3]
    cdef Py_ssize_t strides[3]
    cdef int call(self, tuple operands, out) except -1
    cdef bint run(self, char **addresses, tuple operands) except -1
    cdef bint suits(self, char *operand, Py_ssize_t at, char *out) noexcept
