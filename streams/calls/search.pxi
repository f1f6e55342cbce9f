# Finding out whether a function's arguments hold anything that it is to get something else for.

cdef enum Role:
    ATOM, CONTAINER, REPLACED, ARRAY

cdef enum:
    # Remembering every container would take most of a search. It is enough for an end, and for a
    # linear cost, to remember one whenever this many items have gone by.
    STRETCH = 64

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
    return len(array) if isinstance(array, bytearray) else array.nbytes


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


cdef long long weigh_container(container) except -2:
    cdef dict arrays = {}
    cdef set seen = set()
    cdef list stack = [container]
    cdef Py_ssize_t credit = STRETCH
    while stack:
        container = stack.pop()
        credit -= len(container) + 1
        if credit < 0:
            if id(container) in seen:
                credit = 0
                continue
            seen.add(id(container))
            credit = STRETCH
        if type(container) is dict:
            for item in (<dict>container).values():
                if is_replaced(item, stack, arrays):
                    return -1
        else:
            for item in container.values() if isinstance(container, dict) else container:
                if is_replaced(item, stack, arrays):
                    return -1
    return sum(arrays.values())


cdef inline bint is_replaced(item, list stack, dict arrays) except -1:
    """If it isn't, a container goes on the stack, and an array is weighed."""
    cdef Role role = role_of(item)
    if role == CONTAINER:
        stack.append(item)
    elif role == ARRAY:
        arrays[id(item)] = size_of(item)
    return role == REPLACED
