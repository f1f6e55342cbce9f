cimport cython

cdef Py_ssize_t BLOCK_BYTES
cdef dict _UFUNCS
cdef object _without_warnings

@cython.locals(position=Py_ssize_t, sources=list, targets=list)
cpdef move(list calls, list inputs, dict outputs)
cpdef _fill(op, sources, targets)
