"""Diverts the builtin functions that tell the time. See `diversions.pyi`."""

from cpython.object cimport PyObject

import datetime
import time

cdef extern from "Python.h":
    ctypedef object (*PyCFunction)(object, PyObject *)

    ctypedef struct PyMethodDef:
        PyCFunction ml_meth

    ctypedef struct PyCFunctionObject:
        PyMethodDef *m_ml

    void *PyInterpreterState_Get()
    object PyObject_Vectorcall(object, PyObject **, size_t, PyObject *)

ctypedef object (*WithKeywords)(object, PyObject **, Py_ssize_t, PyObject *)

cdef enum:
    MONOTONIC, MONOTONIC_NS, PERF_COUNTER, PERF_COUNTER_NS, TIME, TIME_NS, SLEEP, UTCNOW, NOW, COUNT

cdef tuple builtins = (
    time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns, time.time,
    time.time_ns, time.sleep, datetime.datetime.utcnow, datetime.datetime.now,
)
cdef PyCFunction originals[COUNT]
cdef object ask = None
# Other interpreters share the functions' definitions, and must touch no object of this one's.
cdef void *interpreter = PyInterpreterState_Get()


cdef object call(int which, owner, PyObject *argument):
    if PyInterpreterState_Get() != interpreter:
        return originals[which](owner, argument)
    stand_in = ask(builtins[which].__name__, owner)
    if stand_in is None:
        return originals[which](owner, argument)
    return stand_in() if argument == NULL else stand_in(<object>argument)


# A builtin's C function isn't told which builtin it was called as, so each needs one of its own.
cdef object monotonic(owner, PyObject *none): return call(MONOTONIC, owner, none)
cdef object monotonic_ns(owner, PyObject *none): return call(MONOTONIC_NS, owner, none)
cdef object perf_counter(owner, PyObject *none): return call(PERF_COUNTER, owner, none)
cdef object perf_counter_ns(owner, PyObject *none): return call(PERF_COUNTER_NS, owner, none)
cdef object wall_time(owner, PyObject *none): return call(TIME, owner, none)
cdef object wall_time_ns(owner, PyObject *none): return call(TIME_NS, owner, none)
cdef object sleep(owner, PyObject *seconds): return call(SLEEP, owner, seconds)
cdef object utcnow(owner, PyObject *none): return call(UTCNOW, owner, none)


cdef object now(owner, PyObject **arguments, Py_ssize_t count, PyObject *names):
    stand_in = ask("now", owner) if PyInterpreterState_Get() == interpreter else None
    if stand_in is None:
        return (<WithKeywords><void *>originals[NOW])(owner, arguments, count, names)
    return PyObject_Vectorcall(stand_in, arguments, count, names)


cdef PyCFunction detours[COUNT]
detours[:] = [
    monotonic, monotonic_ns, perf_counter, perf_counter_ns, wall_time, wall_time_ns, sleep, utcnow,
    <PyCFunction><void *>now,
]


def divert(asked):
    global ask
    ask = asked
    for which, builtin in enumerate(builtins):
        if is_builtin(builtin):
            originals[which] = (<PyCFunctionObject *>builtin).m_ml.ml_meth
            (<PyCFunctionObject *>builtin).m_ml.ml_meth = detours[which]


def restore():
    for which, builtin in enumerate(builtins):
        if is_builtin(builtin):
            (<PyCFunctionObject *>builtin).m_ml.ml_meth = originals[which]


cdef bint is_builtin(function):
    """It isn't if a test had a mock in its place while this module was imported."""
    return type(function) is type(len)
