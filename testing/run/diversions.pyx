"""Diverts the builtin functions that tell the time. See `diversions.pyi`."""

from cpython.object cimport PyObject

import datetime
import sys
import time

cdef extern from "Python.h":
    ctypedef object (*PyCFunction)(object, PyObject *)

    ctypedef struct PyMethodDef:
        PyCFunction ml_meth
        int ml_flags

    ctypedef struct PyCFunctionObject:
        PyMethodDef *m_ml

    enum: METH_VARARGS

    void *PyInterpreterState_Get()
    object PyObject_Vectorcall(object, PyObject **, size_t, PyObject *)

ctypedef object (*WithKeywords)(object, PyObject **, Py_ssize_t, PyObject *)

cdef enum:
    MONOTONIC, MONOTONIC_NS, PERF_COUNTER, PERF_COUNTER_NS, TIME, TIME_NS, SLEEP, UTCNOW, TODAY, NOW
    GMTIME, LOCALTIME, CTIME, ASCTIME, STRFTIME, COUNT

cdef tuple builtins = (
    time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns, time.time,
    time.time_ns, time.sleep, datetime.datetime.utcnow,
    datetime.date.today if sys.version_info >= (3, 14) else None,  # Before, it calls `time.time`.
    datetime.datetime.now, time.gmtime, time.localtime, time.ctime, time.asctime, time.strftime,
)
cdef tuple names = tuple([getattr(builtin, "__name__", None) for builtin in builtins])
cdef PyCFunction originals[COUNT]
cdef bint is_diverted[COUNT]
cdef object ask = None
# Other interpreters share the functions' definitions, and must touch no object of this one's.
cdef void *interpreter = PyInterpreterState_Get()


cdef object call(int which, owner, PyObject *argument):
    if PyInterpreterState_Get() != interpreter:
        return originals[which](owner, argument)
    stand_in = ask(names[which], owner)
    if stand_in is None:
        return originals[which](owner, argument)
    return stand_in() if argument == NULL else stand_in(<object>argument)


cdef object convert(int which, owner, PyObject *arguments):
    """These read the system's clock in C, unless they are given a time. So they are given one."""
    if PyInterpreterState_Get() != interpreter:
        return originals[which](owner, arguments)
    cdef tuple given = <tuple>arguments
    cdef Py_ssize_t place = which == STRFTIME
    cdef bint is_none = which < ASCTIME and len(given) == 1 and given[0] is None
    if (len(given) == place or is_none) and (read := ask("time", owner)) is not None:
        given = (*given[:place], read() if which < ASCTIME else builtins[LOCALTIME](read()))
    return originals[which](owner, <PyObject *>given)


# A builtin's C function isn't told which builtin it was called as, so each needs one of its own.
cdef object monotonic(owner, PyObject *none): return call(MONOTONIC, owner, none)
cdef object monotonic_ns(owner, PyObject *none): return call(MONOTONIC_NS, owner, none)
cdef object perf_counter(owner, PyObject *none): return call(PERF_COUNTER, owner, none)
cdef object perf_counter_ns(owner, PyObject *none): return call(PERF_COUNTER_NS, owner, none)
cdef object wall_time(owner, PyObject *none): return call(TIME, owner, none)
cdef object wall_time_ns(owner, PyObject *none): return call(TIME_NS, owner, none)
cdef object sleep(owner, PyObject *seconds): return call(SLEEP, owner, seconds)
cdef object utcnow(owner, PyObject *none): return call(UTCNOW, owner, none)
cdef object today(owner, PyObject *none): return call(TODAY, owner, none)
cdef object gmtime(owner, PyObject *arguments): return convert(GMTIME, owner, arguments)
cdef object localtime(owner, PyObject *arguments): return convert(LOCALTIME, owner, arguments)
cdef object ctime(owner, PyObject *arguments): return convert(CTIME, owner, arguments)
cdef object asctime(owner, PyObject *arguments): return convert(ASCTIME, owner, arguments)
cdef object strftime(owner, PyObject *arguments): return convert(STRFTIME, owner, arguments)


cdef object now(owner, PyObject **arguments, Py_ssize_t count, PyObject *keywords):
    stand_in = ask("now", owner) if PyInterpreterState_Get() == interpreter else None
    if stand_in is None:
        return (<WithKeywords><void *>originals[NOW])(owner, arguments, count, keywords)
    return PyObject_Vectorcall(stand_in, arguments, count, keywords)


cdef PyCFunction detours[COUNT]
detours[:] = [
    monotonic, monotonic_ns, perf_counter, perf_counter_ns, wall_time, wall_time_ns, sleep, utcnow,
    today, <PyCFunction><void *>now, gmtime, localtime, ctime, asctime, strftime,
]


def divert(asked):
    global ask
    ask = asked
    for which in range(COUNT):
        definition = definition_of(which)
        if definition != NULL and not is_diverted[which]:
            originals[which], definition.ml_meth = definition.ml_meth, detours[which]
            is_diverted[which] = True


def restore():
    for which in range(COUNT):
        definition = definition_of(which)
        # A library such as time-machine may have put its own detour over ours, and will put ours
        # back. That then stays until the next time, and finds no stand-in meanwhile.
        if definition != NULL and definition.ml_meth == detours[which]:
            definition.ml_meth, is_diverted[which] = originals[which], False


cdef PyMethodDef *definition_of(int which):
    """It has none if a test had a mock in its place while this module was imported."""
    builtin = builtins[which]
    if type(builtin) is not type(len):
        return NULL
    cdef PyMethodDef *definition = (<PyCFunctionObject *>builtin).m_ml
    return definition if which < GMTIME or definition.ml_flags == METH_VARARGS else NULL
