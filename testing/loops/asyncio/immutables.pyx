"""Changes to builtin types, which Python refuses to make. See `immutables.pyi`."""

cdef extern from "Python.h":
    ctypedef struct PyTypeObject:
        unsigned long tp_flags

    unsigned long Py_TPFLAGS_IMMUTABLETYPE


def set_attribute(type owner, name, value):
    cdef unsigned long immutable = (<PyTypeObject *>owner).tp_flags & Py_TPFLAGS_IMMUTABLETYPE
    (<PyTypeObject *>owner).tp_flags ^= immutable
    try:
        setattr(owner, name, value)
    finally:
        (<PyTypeObject *>owner).tp_flags |= immutable
