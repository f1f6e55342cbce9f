from millstream.base cimport native
from millstream.streams.arguments cimport Arguments
from millstream.streams.engine.work cimport Work

cdef object _set_running, _library, CoroutineType, FunctionType, MethodType
cdef frozenset _NATIVE

cpdef bint is_async(function) except -1
cdef _name(function)
cpdef mark_running(node)

cdef class FunctionWork(Work):
    cdef readonly object _function, _continuation
    cdef readonly Arguments _arguments

    cpdef conclude(self, node, result)
