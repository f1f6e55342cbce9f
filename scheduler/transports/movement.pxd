cimport cython

cdef dict _UFUNCS
cdef object _without_warnings

@cython.locals(position=Py_ssize_t, sources=list)
cpdef move(list calls, list inputs, dict outputs)
cpdef _fill(op, sources, targets)
