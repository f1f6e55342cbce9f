cimport cython

cdef object _CONTAINER, _SOUGHT, _ARRAY
cdef Py_ssize_t _STRETCH
cdef frozenset _ATOMS

@cython.locals(credit=Py_ssize_t, plain=dict)
cpdef long long weigh(container, tuple sought) except -2
cdef bint _is_sought(item, tuple sought, dict roles, list stack, dict arrays) except -1
@cython.locals(old=list, new=list, position=Py_ssize_t)
cpdef substitute(value, replace, dict seen)
