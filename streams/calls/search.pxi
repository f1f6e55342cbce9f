# Finding out whether a function's arguments hold anything that it is to get something else for.

cdef enum Role:
    ATOM, CONTAINER, REPLACED, ARRAY

cdef enum:
    # Remembering every container would take most of a search. It is enough for an end, and for a
    # linear cost, to remember one whenever this many items have gone by.
    STRETCH = 512
    DEEPEST = 32

cdef tuple CONTAINER_TYPES = (list, tuple, dict)
cdef tuple REPLACED_TYPES = (View, Writes, Task, Opaque)
cdef tuple ARRAY_TYPES = (ndarray, memoryview, bytearray)


cdef inline Role role_of(value) noexcept:
    cdef object kind = type(value)
    if kind is str or kind is int or kind is float or value is None or kind is bool:
        return ATOM
    if kind is dict or kind is list or kind is tuple:
        return CONTAINER
    if kind is ndarray:
        return ARRAY
    if is_any(kind, CONTAINER_TYPES):
        return CONTAINER
    if is_any(kind, REPLACED_TYPES):
        return REPLACED
    return ARRAY if is_any(kind, ARRAY_TYPES) else ATOM


cdef extern from *:
    """
    #define ms_is_subtype(a, b) PyType_IsSubtype((PyTypeObject *)(a), (PyTypeObject *)(b))
    """
    bint is_subtype "ms_is_subtype"(object kind, object base)


cdef bint is_any(kind, tuple bases) noexcept:
    for base in bases:
        if is_subtype(kind, base):
            return True
    return False


cdef inline long long size_of(array) except -1:
    if type(array) is not ndarray and isinstance(array, bytearray):
        return len(array)
    return array.nbytes


cpdef long long weigh(value) except -2:
    cdef Role role = role_of(value)
    if role == ATOM:
        return len(<bytes>value) if type(value) is bytes else 0
    if role == ARRAY:
        return size_of(value)
    return -1 if role == REPLACED else weigh_container(value)


cdef long long weigh_arguments(tuple args, dict kwargs) except -2:
    cdef long long total = 0, nbytes
    for value in args + tuple(kwargs.values()) if kwargs else args:
        nbytes = weigh(value)
        if nbytes < 0:
            return -1
        total += nbytes
    return total


@cython.final
cdef class Search:
    """One argument's. It goes into a container as it comes to it, while that is in the cache."""

    cdef dict arrays
    cdef set seen
    cdef list too_deep  # Containers to go on from, once the C stack has unwound.
    cdef Py_ssize_t credit

    cdef bint finds_in(self, container, int depth) except -1:
        cdef Py_ssize_t at = 0
        cdef PyObject *borrowed
        self.credit -= len(container) + 1
        if self.credit < 0:
            if id(container) in self.seen:
                self.credit = 0
                return False
            self.seen.add(id(container))
            self.credit = STRETCH
        if type(container) is dict and HAS_GIL:  # Without it, a borrowed item could be freed.
            while PyDict_Next(container, &at, NULL, &borrowed):
                item = <object>borrowed
                if self.finds(item, depth):
                    return True
            return False
        for item in container.values() if isinstance(container, dict) else container:
            if self.finds(item, depth):
                return True
        return False

    cdef inline bint finds(self, item, int depth) except -1:
        if type(item) is str or type(item) is int or type(item) is float:
            return False
        cdef Role role = role_of(item)
        if role == CONTAINER:
            if depth < DEEPEST:
                return self.finds_in(item, depth + 1)
            self.too_deep.append(item)
        elif role == ARRAY:
            self.arrays[id(item)] = size_of(item)
        return role == REPLACED


cdef long long weigh_container(container) except -2:
    cdef Search search = Search.__new__(Search)
    search.arrays, search.seen, search.too_deep, search.credit = {}, set(), [container], STRETCH
    while search.too_deep:
        if search.finds_in(search.too_deep.pop(), 0):
            return -1
    return sum(search.arrays.values())
