cdef class Definition:
    cdef public object name, _infer, _accumulates, _outputs, _values, _bounded, _gates, _per_worker
    cdef public object _cache, _casting, _inline, _arguments, _implementations, _parameters, _token
    cdef public Py_ssize_t _arity
    cdef public bint _plain, _elementwise, _pure, _scalars
