cimport cython

cdef class Expected:
    cpdef bint holds(self, value) except -1

@cython.locals(known=Expected)
cpdef bint matches(expected, value) except -1

cdef class Same(Expected):
    cdef readonly object reference

    cpdef bint holds(self, value) except -1

cdef class Items(Expected):
    cdef object _address, _kind, _read
    cdef list _items

    @cython.locals(position=Py_ssize_t)
    cpdef bint holds(self, value) except -1

cdef class Entries(Expected):
    cdef object _address
    cdef list _items

    @cython.locals(found=dict, position=Py_ssize_t)
    cpdef bint holds(self, value) except -1

cdef class Names(Expected):
    cdef object _kind, _space
    cdef bint _bare
    cdef list _names, _values
    cdef public frozenset absent

    @cython.locals(count=Py_ssize_t, position=Py_ssize_t)
    cpdef bint holds(self, value) except -1

@cython.locals(plain=dict)
cdef _look_up(space, name)

cdef class Cells(Expected):
    cdef tuple _names
    cdef list _values

    @cython.locals(cells=tuple, position=Py_ssize_t)
    cpdef bint holds(self, value) except -1

cpdef contents_of(cell)

cdef class State(Expected):
    cdef object _read, _saved

    cpdef bint holds(self, value) except -1

cdef class Bytes(Expected):
    cdef object __weakref__, _dtype, _shape, _strides
    cdef readonly object data

    cpdef bint holds(self, value) except -1

cdef _in_order(array)

@cython.final
cdef class Guards:
    cdef list _holders, _expected, _paths
    cdef readonly list arrays

    @cython.locals(expected=Expected, position=Py_ssize_t)
    cdef Py_ssize_t _first_change(self) except -2

@cython.locals(same=Same)
cdef _target(holder)
