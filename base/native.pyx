"""The interpreter's services that Python code can't provide safely or quickly. See `native.pyi`."""

cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport (
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.version cimport PY_VERSION_HEX
from libc.string cimport memset

import os
import sys
import threading
from collections import deque

from millstream.base.log import logger

cdef extern from *:
    """
    typedef struct { int depth, has_postponed, resuming, has_error; } ms_thread;
    #ifdef _MSC_VER
    static __declspec(thread) ms_thread ms_this_thread;
    #else
    static _Thread_local ms_thread ms_this_thread;
    #endif
    """
    ctypedef struct Thread "ms_thread":
        int depth  # How many critical sections it is in.
        bint has_postponed, resuming, has_error

    Thread this_thread "ms_this_thread"

    ctypedef struct PyFrameObject
    PyFrameObject *PyEval_GetFrame()
    object PyFrame_GetCode "(PyObject *)PyFrame_GetCode"(PyFrameObject *frame)
    int PyFrame_GetLasti(PyFrameObject *frame)
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int signals) nogil


cdef Mutex the_mutex


cdef Mutex *mutex() noexcept:
    return &the_mutex


# Source locations.

cdef enum:
    RECENT_SITES = 256

# A loop makes a call for the program, as in `nursery.start_soon(stream.run, ...)`.
cdef tuple LIBRARY = (
    *[f"millstream.{each}." for each in ("memory", "streams", "kernels", "scheduler", "testing")],
    *("anyio.", "asyncio.", "trio."),
)
cdef tuple NOWHERE = (compile("", "<unknown>", "exec"), 0)
cdef dict in_library = {}  # By file name.
cdef list recent_sites = [NOWHERE] * RECENT_SITES  # So that the tasks of one line share a tuple.


cpdef tuple caller():
    cdef PyFrameObject *innermost = PyEval_GetFrame()
    cdef tuple site = NOWHERE
    cdef int offset
    cdef size_t place
    frame = None if innermost is NULL else <object><PyObject *>innermost
    while frame is not None:
        code = PyFrame_GetCode(<PyFrameObject *><PyObject *>frame)
        offset = PyFrame_GetLasti(<PyFrameObject *><PyObject *>frame)
        place = ((<size_t><PyObject *>code >> 4) + (<size_t>offset >> 1)) % RECENT_SITES
        site = <tuple>recent_sites[place]
        if site[0] is code and <int>site[1] == offset:
            break
        site = code, offset
        ours = in_library.get(code.co_filename)
        if ours is None:
            module = f"{frame.f_globals.get('__name__')}."
            ours = in_library[code.co_filename] = module.startswith(LIBRARY)
        if not ours:
            recent_sites[place] = site
            break
        frame = frame.f_back
    return site


cdef extern from "Python.h":
    int PyGC_Disable()
    int PyGC_Enable()


def thread_frames():
    cdef bint was_enabled = PY_VERSION_HEX < 0x030C0000 and PyGC_Disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            PyGC_Enable()


def with_site(target):
    def run(function, /, *args, **kwargs):
        return target(function, args, kwargs, caller())

    return run


# Critical sections.

cdef object local = threading.local()  # Has `postponed` and `error` while `this_thread` says so.


cpdef bint inside() noexcept:
    return this_thread.depth > 0


def later(function, *args):
    if not this_thread.depth:
        function(*args)
    elif this_thread.has_postponed:
        local.postponed.append((function, args))
    else:
        local.postponed = deque([(function, args)])
        this_thread.has_postponed = True


cdef void enter() noexcept:
    this_thread.depth += 1


cdef void leave() noexcept:
    """Leaving the outermost section makes the postponed calls. `raise_held` must follow."""
    this_thread.depth -= 1
    if this_thread.has_postponed and not (this_thread.depth or this_thread.resuming):
        resume()


cdef void resume() noexcept:
    this_thread.resuming = True  # One of the calls may leave a section, and must not be overtaken.
    postponed, held = local.postponed, take_held()
    while postponed:
        function, args = postponed.popleft()
        try:
            function(*args)
        except Exception as error:
            insist(log_failure, (error,))
        except BaseException as error:
            held = error
    this_thread.has_postponed = this_thread.resuming = False
    if held is not None:
        hold_back(held)


def log_failure(error):
    logger.error("A call from a finalizer or a signal handler failed.", exc_info=error)


cdef void hold_back(error) noexcept:
    """Keep an exception, such as Ctrl-C's, until what is under way has been completed."""
    local.error = error
    this_thread.has_error = True


cdef take_held():
    if not this_thread.has_error:
        return None
    this_thread.has_error = False
    return vars(local).pop("error")


cdef int raise_held() except -1:
    if this_thread.has_error:
        raise take_held()
    return 0


cdef void insist(function, tuple args) noexcept:
    """Make a call that does no harm if made twice. If it is cut short, make it again."""
    held = take_held()  # Or a native call that `function` makes would raise it.
    for _ in range(2):
        try:
            function(*args)
            break
        except BaseException as error:
            held = error
    if held is not None:
        hold_back(held)


cdef set stalled = set()  # The threads that wait for one lock from inside another's section.


@cython.final
cdef class Lock:
    cdef PyThread_type_lock handle
    cdef unsigned long holder
    cdef object mend

    def __cinit__(self, mend=None):
        self.mend = mend
        self.reset()

    def __dealloc__(self):
        if self.handle and not self.holder:
            PyThread_free_lock(self.handle)

    def reset(self):
        self.handle, self.holder = PyThread_allocate_lock(), 0
        if not self.handle:
            raise MemoryError

    def call(self, function, *args):
        cdef bint taken = self.holder != thread_id() and self.acquire()
        enter()
        try:
            return function(*args)
        except BaseException:
            if taken and self.mend is not None:
                insist(self.mend, ())
            raise
        finally:
            if taken:
                self.holder = 0
                PyThread_release_lock(self.handle)
            leave()
            raise_held()

    cdef bint acquire(self) except -1:
        """False if the holder is stalled too, and so may be waiting for this very thread."""
        cdef bint taken = PyThread_acquire_lock_timed(self.handle, 0, 0)
        cdef long long microseconds = 1000 if inside() else -1
        if not taken:
            if inside():
                stalled.add(thread_id())
            while True:
                with nogil:
                    taken = PyThread_acquire_lock_timed(self.handle, microseconds, 0)
                if taken or self.holder in stalled:
                    break
            stalled.discard(thread_id())
        if taken:
            self.holder = thread_id()
        return taken


def after_fork():
    memset(&the_mutex, 0, sizeof(Mutex))
    stalled.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)
