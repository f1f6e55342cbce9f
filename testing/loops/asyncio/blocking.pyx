"""Diverts the builtin methods in which one thread waits for another. See `blocking.pyi`."""

from cpython.object cimport PyObject, PyTypeObject

from _queue import Empty, SimpleQueue
from _thread import LockType, RLock

cdef extern from "Python.h":
    ctypedef PyObject *(*PyCFunction)(PyObject *, PyObject *)

    ctypedef struct PyMethodDef:
        PyCFunction ml_meth
        int ml_flags

    ctypedef struct PyMethodDescrObject:
        PyMethodDef *d_method

    enum: METH_FASTCALL, METH_KEYWORDS, METH_METHOD, METH_NOARGS, METH_O

    object PyDescr_NewMethod(PyTypeObject *, PyMethodDef *)
    void *PyInterpreterState_Get()
    object PyObject_Vectorcall(object, PyObject **, size_t, PyObject *)

# A method's C signature differs from one Python to the next, and its flags tell which it has. All
# take the object and then up to four words, so a detour takes four, and reads only those it got.
ctypedef PyObject *(*Method)(PyObject *, void *, void *, void *, void *) noexcept

cdef enum:
    LOCK_ACQUIRE, LOCK_ENTER, RLOCK_ACQUIRE, RLOCK_ENTER, RLOCK_RESTORE, QUEUE_GET, COUNT

cdef tuple names = (
    (LockType, "acquire"), (LockType, "__enter__"), (RLock, "acquire"), (RLock, "__enter__"),
    (RLock, "_acquire_restore"), (SimpleQueue, "get"),
)
cdef PyMethodDef *definitions[COUNT]  # Python's own, through which every call goes.
cdef PyMethodDef originals[COUNT]
cdef list reals = []  # Methods like them that are never diverted.
cdef void *interpreter = PyInterpreterState_Get()
cdef object wait = None

for which, (owner, name) in enumerate(names):
    descriptor = vars(owner)[name]
    definitions[which] = (<PyMethodDescrObject *>descriptor).d_method
    originals[which] = definitions[which][0]
    reals.append(PyDescr_NewMethod(<PyTypeObject *>owner, &originals[which]))

really_acquire = reals[LOCK_ACQUIRE]


# What the methods do. Bad arguments go to the real ones, which raise the errors.

def acquire(lock, blocking=True, timeout=-1):
    real = reals[LOCK_ACQUIRE if type(lock) is LockType else RLOCK_ACQUIRE]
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
    if lock._is_owned() or not reals[RLOCK_ACQUIRE](lock, False):
        return False
    RLock.release(lock)
    return True


def reacquire(lock, state):
    """A condition takes its `RLock` back in this way, at the end of a wait."""
    acquire(lock)
    RLock.release(lock)
    return reals[RLOCK_RESTORE](lock, state)


def get(queue, block=True, timeout=None):
    while block and (timeout is None or timeout > 0) and SimpleQueue.empty(queue):
        over = wait(lambda: not SimpleQueue.empty(queue), timeout)
        if over is None:
            break
        if not over:
            raise Empty
    return reals[QUEUE_GET](queue, block, timeout)


cdef tuple stand_ins = (acquire, acquire, acquire, acquire, reacquire, get)


# From C to those.

cdef object call(int which, owner, void *a, void *b, void *c, void *d):
    cdef int flags = originals[which].ml_flags
    method = stand_ins[which].__get__(owner)
    if flags & METH_METHOD:
        return PyObject_Vectorcall(method, <PyObject **>b, <size_t>c, <PyObject *>d)
    if flags & METH_FASTCALL:
        return PyObject_Vectorcall(method, <PyObject **>a, <size_t>b, <PyObject *>c)
    if flags & METH_NOARGS:
        return method()
    if flags & METH_O:
        return method(<object>a)
    return method(*<tuple>a, **<dict>b) if flags & METH_KEYWORDS and b else method(*<tuple>a)


ctypedef PyObject *(*Call)(int, PyObject *, void *, void *, void *, void *) noexcept

cdef PyObject *detour(int which, PyObject *o, void *a, void *b, void *c, void *d) noexcept:
    # Other interpreters share the definitions, and must touch no object of this one's.
    if PyInterpreterState_Get() != interpreter:
        return (<Method><void *>originals[which].ml_meth)(o, a, b, c, d)
    return (<Call><void *>call)(which, o, a, b, c, d)


# A C function isn't told which method it was called as, so each needs one of its own.
cdef PyObject *lock_acquire(PyObject *o, void *a, void *b, void *c, void *d) noexcept:
    return detour(LOCK_ACQUIRE, o, a, b, c, d)
cdef PyObject *lock_enter(PyObject *o, void *a, void *b, void *c, void *d) noexcept:
    return detour(LOCK_ENTER, o, a, b, c, d)
cdef PyObject *rlock_acquire(PyObject *o, void *a, void *b, void *c, void *d) noexcept:
    return detour(RLOCK_ACQUIRE, o, a, b, c, d)
cdef PyObject *rlock_enter(PyObject *o, void *a, void *b, void *c, void *d) noexcept:
    return detour(RLOCK_ENTER, o, a, b, c, d)
cdef PyObject *rlock_restore(PyObject *o, void *a, void *b, void *c, void *d) noexcept:
    return detour(RLOCK_RESTORE, o, a, b, c, d)
cdef PyObject *queue_get(PyObject *o, void *a, void *b, void *c, void *d) noexcept:
    return detour(QUEUE_GET, o, a, b, c, d)

cdef Method detours[COUNT]
detours[:] = [lock_acquire, lock_enter, rlock_acquire, rlock_enter, rlock_restore, queue_get]


def divert(instead):
    global wait
    wait = instead
    for which in range(COUNT):
        definitions[which].ml_meth = <PyCFunction><void *>detours[which]


def restore():
    for which in range(COUNT):
        definitions[which].ml_meth = originals[which].ml_meth
