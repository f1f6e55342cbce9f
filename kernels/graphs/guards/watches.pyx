"""Comparing how things were when a recording began with how they are. See `watches.pyi`."""

cimport cython

import numpy as np

from millstream.kernels.graphs.guards.trust import is_constant

MISSING = object()


cdef class Expected:
    cpdef bint holds(self, value) except -1:
        raise NotImplementedError

    def change(self, value, path):
        return f"{path} has changed"


cpdef bint matches(expected, value) except -1:
    if value is expected:
        return True
    if isinstance(expected, Expected):
        return (<Expected>expected).holds(value)
    if type(value) is not type(expected) or not is_constant(value):
        return False
    if isinstance(value, np.generic):
        return value.dtype == expected.dtype and value.tobytes() == expected.tobytes()
    # The text tells 0.0 from -0.0, and finds NaN the same as itself.
    return repr(value) == repr(expected) if type(value) in (float, complex) else value == expected


@cython.final
cdef class Same(Expected):
    cdef readonly object reference

    def __init__(self, reference):
        self.reference = reference

    cpdef bint holds(self, value) except -1:
        return value is not None and self.reference() is value


@cython.final
cdef class Items(Expected):
    cdef object kind, read, address
    cdef list items

    def __init__(self, kind, read, items, address=0):
        self.kind, self.read, self.items, self.address = kind, read, items, address

    cpdef bint holds(self, value) except -1:
        cdef Py_ssize_t at
        if type(value) is not self.kind or (self.address and id(value) != self.address):
            return False
        found = value if self.read is None else self.read(value)
        if len(found) != len(self.items):
            return False
        for at in range(len(self.items)):
            if not matches(self.items[at], found[at]):
                return False
        return True


@cython.final
cdef class Entries(Expected):
    cdef object address
    cdef list items

    def __init__(self, items, address):
        self.items, self.address = items, address

    cpdef bint holds(self, value) except -1:
        cdef Py_ssize_t at = 0
        if (
            type(value) is not dict
            or id(value) != self.address
            or 2 * len(value) != len(self.items)
        ):
            return False
        for key, item in (<dict>value).items():
            if not (matches(self.items[at], key) and matches(self.items[at + 1], item)):
                return False
            at += 2
        return True


@cython.final
cdef class Names(Expected):
    cdef object kind, space
    cdef bint bare
    cdef list names, values
    cdef public frozenset absent

    def __init__(self, kind, space, *, bare=False):
        self.kind, self.space, self.bare = kind, space, bare
        self.names, self.values, self.absent = [], [], frozenset()

    def add(self, name, expected):
        self.names.append(name)
        self.values.append(expected)

    cpdef bint holds(self, value) except -1:
        cdef Py_ssize_t count = len(self.names), at
        if type(value) is not self.kind:
            return False
        space = None if self.space is None else getattr(value, self.space)
        for at in range(count):
            if not matches(self.values[at], look_up(value, space, self.names[at])):
                return False
        if space is None or len(space) == count:
            return True
        return self.absent is not None and (not self.absent or self.absent.isdisjoint(space))

    def change(self, value, path):
        space = None if self.space is None else getattr(value, self.space, {})
        for name, expected in zip(self.names, self.values):
            found = look_up(value, space, name)
            if not matches(expected, found):
                own = name if self.bare else f"{path}.{name}"
                if {type(expected), type(found)} <= {bool, int, float, type(None)}:
                    return f"{own} was {expected!r}, and is {found!r}"
                return f"{own} has changed"
        return f"{path} has changed"


cdef look_up(value, space, name):
    if space is None:
        return getattr(value, name, MISSING)
    return (<dict>space).get(name, MISSING) if type(space) is dict else space.get(name, MISSING)


@cython.final
cdef class Cells(Expected):
    cdef tuple names
    cdef list values

    def __init__(self, names, values):
        self.names, self.values = names, values

    cpdef bint holds(self, value) except -1:
        return self.first_change(value) is None

    def change(self, value, path):
        return f"{self.first_change(value) or path} has changed"

    cdef first_change(self, function):
        cdef tuple cells = function.__closure__
        cdef Py_ssize_t at
        for at in range(len(self.values)):
            if not matches(self.values[at], contents_of(cells[at])):
                return self.names[at]
        return None


cpdef contents_of(cell):
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@cython.final
cdef class State(Expected):
    cdef object read, saved

    def __init__(self, read, value):
        self.read, self.saved = read, read(value)

    cpdef bint holds(self, value) except -1:
        return self.read(value) == self.saved


@cython.final
cdef class Bytes(Expected):
    cdef object dtype, shape, strides
    cdef readonly bytes data
    cdef object __weakref__

    def __init__(self, array):
        self.dtype, self.shape, self.strides = array.dtype, array.shape, array.strides
        self.data = in_order(array).tobytes()

    cpdef bint holds(self, value) except -1:
        if value.shape != self.shape or value.strides != self.strides or value.dtype != self.dtype:
            return False
        # This compares the two where they lie. Equality would need a copy of the array.
        return (<object>self.data).startswith(in_order(value))


cdef in_order(array):
    """A contiguous array of its elements, which is no copy unless they have gaps."""
    if type(array) is np.ndarray and array.flags.c_contiguous:
        return array
    return np.asarray(array).ravel("K")


@cython.final
cdef class Guards:
    cdef list holders  # Each is a `Same`, or the object itself.
    cdef list expected, paths
    cdef readonly list arrays

    def __init__(self):
        self.holders, self.expected, self.paths, self.arrays = [], [], [], []

    def add(self, holder, Expected expected not None, path):
        self.holders.append(holder)
        self.expected.append(expected)
        self.paths.append(path)

    def hold(self):
        return self.first_change() < 0

    def change(self):
        cdef Py_ssize_t at = self.first_change()
        if at < 0:
            return ""
        holder, path = target(self.holders[at]), self.paths[at]
        return f"{path} has gone" if holder is None else self.expected[at].change(holder, path)

    cdef Py_ssize_t first_change(self) except -2:
        cdef Py_ssize_t at
        for at in range(len(self.holders)):
            holder = target(self.holders[at])
            if holder is None or not (<Expected>self.expected[at]).holds(holder):
                return at
        return -1


cdef target(holder):
    return (<Same>holder).reference() if type(holder) is Same else holder
