from millstream.streams.engine.node cimport Node, Outcome

cdef class Handle:
    cdef object __weakref__
    cdef readonly Node _node
    cdef readonly Outcome _outcome
    cdef readonly object _out
