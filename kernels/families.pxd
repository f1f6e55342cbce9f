cimport cython

@cython.locals(family=list, layouts=list, shape=tuple)
cpdef tuple family_of(tuple key)
@cython.locals(axis=Py_ssize_t)
cpdef bint broadcasts(tuple shape, tuple target) except -1
