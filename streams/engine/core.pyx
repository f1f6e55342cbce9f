"""The engine's native core. `core.pyi` says what each name does.

A task comes in through `Scheduler.admit`, and leaves through `Scheduler.finish`. Each step between
takes the mutex, changes a few pointers, and lets go. Python code, such as a task's work, a back end
or an observer, is called only in between. Ctrl-C can cut that code short, so such calls are made
through `insist`, and the exception is raised once the step is complete.
"""

cimport cython
from cpython.contextvars cimport PyContext_CopyCurrent, get_value
from cpython.mem cimport PyMem_RawFree, PyMem_RawRealloc
from cpython.object cimport PyObject
from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.limits cimport LLONG_MIN

from millstream.base.native cimport (
    clock,
    enter,
    hold_back,
    inside,
    insist,
    leave,
    lock,
    new_instance,
    raise_held,
    thread_id,
    unlock,
)
from millstream.memory.core cimport Region, conflicts, record, strand_of

import sys
from contextvars import ContextVar
from time import sleep

from millstream.base.errors import UsageError
from millstream.base.log import log_error
from millstream.base.native import later
from millstream.streams.engine.work import PENDING as STILL_PENDING
from millstream.streams.engine.work import Kind, Placement, State, marker
from millstream.streams.loop.current import current_bridge
from millstream.tracing.record.records import Detail

cdef extern from *:
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1
    bint PyObject_GC_IsTracked(object value)
    void PyObject_GC_Track(void *value)
    void PyObject_GC_UnTrack(void *value)

cdef object PENDING = STILL_PENDING, HOLD = Kind.HOLD, KERNEL = Kind.KERNEL
cdef object SPOT = Placement.SPOT, LOOP = Placement.LOOP, WORKER = Placement.WORKER
cdef bint HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
cdef tuple STATES = (None, *State)
cdef long long LARGEST = 2**62  # Larger numbers, such as a virtual clock's, are cut down to this.

cdef object scope_variable = ContextVar("millstream scope", default=None)
cdef object body_variable = ContextVar("millstream body", default=None)
current_owner, current_body = scope_variable, body_variable
running = ContextVar("millstream task", default=None)


cdef inline long long clamped(number) except? -1:
    return max(-LARGEST, min(number, LARGEST))


include "node.pxi"
include "lane.pxi"
include "roles.pxi"
include "scheduler.pxi"
include "handover.pxi"
include "workers.pxi"
include "wait.pxi"
