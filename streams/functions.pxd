from millstream.streams.arguments cimport Arguments
from millstream.streams.engine.work cimport Work

cdef object _set_running, CoroutineType, FunctionType, MethodType
cdef frozenset _NATIVE

cpdef bint is_async(function) except -1
cdef _name(function)

cdef class FunctionWork(Work):
    cdef readonly object _function
    cdef readonly Arguments _arguments
