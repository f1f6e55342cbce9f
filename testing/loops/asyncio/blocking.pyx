"""Diverts the builtin methods in which one thread waits for another. See `blocking.pyi`."""

from cpython.object cimport PyObject, PyTypeObject

from _queue import Empty, SimpleQueue
from _thread import LockType, RLock

cdef extern from "Python.h":
    ctypedef object (*PyCFunction)(object, PyObject *)

    ctypedef struct PyMethodDef:
        PyCFunction ml_meth
        int ml_flags

    ctypedef struct PyMethodDescrObject:
        PyMethodDef *d_method

    enum: METH_FASTCALL, METH_METHOD, METH_NOARGS

    object PyDescr_NewMethod(PyTypeObject *, PyMethodDef *)
    object PyObject_Vectorcall(object, PyObject **, size_t, PyObject *)

cdef object wait = None


cdef class Method:
    cdef PyMethodDef *definition  # The interpreter's own, through which every call goes.
    cdef PyMethodDef original
    cdef PyCFunction detour
    cdef object real  # A method like it that is never diverted.

    def __init__(self, type owner, name):
        descriptor = vars(owner)[name]
        self.definition = (<PyMethodDescrObject *>descriptor).d_method
        self.original = self.definition[0]
        self.real = PyDescr_NewMethod(<PyTypeObject *>owner, &self.original)
        self.detour = detour_for(self.original.ml_flags)


# What the methods do. Bad arguments go to the real ones, which raise the errors.

def acquire(lock, blocking=True, timeout=-1):
    real = lock_acquire.real if type(lock) is LockType else rlock_acquire.real
    if blocking and (timeout == -1 or timeout > 0):
        while not real(lock, False):
            over = wait(lambda: is_free(lock), None if timeout == -1 else timeout)
            if not over:
                return over is None and real(lock, True, timeout)
        return True
    return real(lock, blocking, timeout)


cdef bint is_free(lock) except -1:
    if type(lock) is LockType:
        return not lock.locked()
    if lock._is_owned() or not rlock_acquire.real(lock, False):
        return False
    lock.release()
    return True


def get(queue, block=True, timeout=None):
    while block and (timeout is None or timeout > 0) and SimpleQueue.empty(queue):
        over = wait(lambda: not SimpleQueue.empty(queue), timeout)
        if over is None:
            break
        if not over:
            raise Empty
    return queue_get.real(queue, block, timeout)


cdef object reacquire(lock, PyObject *state):
    """A condition takes its `RLock` back in this way, at the end of a wait."""
    acquire(lock)
    lock.release()
    return rlock_restore.original.ml_meth(lock, state)


# The C signature of each method differs from one Python to the next.

cdef object stand_in(owner):
    return (get if isinstance(owner, SimpleQueue) else acquire).__get__(owner)

cdef object with_tuple(owner, tuple arguments, PyObject *keywords):
    return stand_in(owner)(*arguments, **({} if keywords == NULL else <dict>keywords))

cdef object with_nothing(owner, PyObject *none):
    return stand_in(owner)()

cdef object with_array(owner, PyObject **arguments, Py_ssize_t count, PyObject *names):
    return PyObject_Vectorcall(stand_in(owner), arguments, count, names)

cdef object with_class(owner, cls, PyObject **arguments, Py_ssize_t count, PyObject *names):
    return with_array(owner, arguments, count, names)


cdef PyCFunction detour_for(int flags) noexcept:
    if flags & METH_METHOD:
        return <PyCFunction><void *>with_class
    if flags & METH_FASTCALL:
        return <PyCFunction><void *>with_array
    return with_nothing if flags & METH_NOARGS else <PyCFunction><void *>with_tuple


cdef Method lock_acquire = Method(LockType, "acquire"), rlock_acquire = Method(RLock, "acquire")
cdef Method queue_get = Method(SimpleQueue, "get")
cdef Method rlock_restore = Method(RLock, "_acquire_restore")
rlock_restore.detour = reacquire
cdef tuple methods = (
    lock_acquire, Method(LockType, "__enter__"), rlock_acquire, Method(RLock, "__enter__"),
    rlock_restore, queue_get,
)
really_acquire = lock_acquire.real


def divert(instead):
    global wait
    wait = instead
    for method in methods:
        (<Method>method).definition.ml_meth = (<Method>method).detour


def restore():
    for method in methods:
        (<Method>method).definition.ml_meth = (<Method>method).original.ml_meth
