"""From `stream.submit` to the engine. `core.pyi` says what each name does."""

cimport cython
from cpython.contextvars cimport PyContextVar_Set, get_value
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject

from millstream.base.native cimport caller, lock, new_instance, thread_id, unlock
from millstream.memory.core cimport Lent, Pending, View, watch
from millstream.streams.engine.core cimport node_for

import functools
import inspect
import sys
from contextvars import ContextVar
from types import BuiltinFunctionType, MethodType

import numpy as np
import sniffio

from millstream.memory.buffer import Writes
from millstream.streams.calls.containers import rewrite
from millstream.streams.calls.continuation import Continuation
from millstream.streams.calls.opaque import Opaque
from millstream.streams.calls.results import detach
from millstream.streams.engine.core import running as running_task
from millstream.streams.engine.work import Kind, Placement
from millstream.streams.task import Task as PublicTask
from millstream.tracing.record.records import Label

cdef extern from *:
    """
    #define ms_is_async(f) (((PyCodeObject *)PyFunction_GET_CODE(f))->co_flags & CO_COROUTINE)
    #define ms_has_attributes(f) (((PyFunctionObject *)(f))->func_dict != NULL)
    """
    bint ms_is_async(object function)
    bint ms_has_attributes(object function)
    bint PyFunction_Check(object value)
    bint PyCoro_CheckExact(object value)

cdef object FUNCTION = Kind.FUNCTION, WORKER = Placement.WORKER
cdef object running = running_task, async_library = sniffio.current_async_library_cvar
cdef object Task = PublicTask
cdef bint HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
cdef type ndarray = np.ndarray, ufunc = np.ufunc, partial = functools.partial

cdef object stream_variable = ContextVar("millstream stream", default=None)
entered = stream_variable

include "calls/search.pxi"
include "calls/arguments.pxi"


cdef class BaseContext(Owner):
    cpdef BaseStream current_stream(self):
        innermost = get_value(stream_variable)
        if innermost is not None and (<BaseStream>(<tuple>innermost)[0]).context is self:
            return <BaseStream>(<tuple>innermost)[0]
        return self.default_stream

    def submit(self, work, Lane lane not None, site, after=(), Outcome outcome=None):
        cdef Node node = node_for(work)
        self.admit(node, lane, site, after, outcome, None)
        return node

    cdef int admit(
        self, Node node, Lane lane, site, after, Outcome outcome, BaseStream stream
    ) except -1:
        if self.sink is not None:
            self.engine.check_submitter()
            raise self.sink.refuse(node, site)
        if not self.dependents.may_lie_in_any(node.writes):
            return self.engine.admit(node, lane, site, after, outcome)
        self.engine.check_submitter()
        writes = node.writes
        self.dependents.before(node.strategy or node)
        self.engine.admit(node, lane, site, after, outcome)
        self.dependents.after(writes, stream)
        return 0

    cdef int check_caller(self) except -1:
        if thread_id() != self.engine.submitter:
            self.engine.refuse_other_thread()
        return 0


cdef class BaseStream:
    def __init__(self, BaseContext context not None, Lane lane not None):
        self.context, self.lane, self.waits = context, lane, ()
        if lane.serial:
            self.reuse_strand = lane
        else:
            self.roster = Roster()

    def submit(self, work, /, *args, **kwargs):
        """Queue a kernel, a plain or async function, or `ms.deferred(start)`. Never blocks."""
        return submit_at(self, work, args, kwargs, caller())

    def run(self, work, /, *args, **kwargs):
        """Await this to submit the work and get its result. Cancelling that cancels the task."""
        # The line is taken now: inside `gather`, say, the coroutine's own caller is the event loop.
        return self._run(work, args, kwargs, caller())

    def enqueue(self, work, site, after=(), Outcome outcome=None):
        cdef Node node = node_for(work)
        self.push(node, site, after, outcome)
        return node

    def put(self, work, site, out=None, after=()):
        cdef Outcome task = new_task()
        self.enqueue(work, site, after, task)
        return task if out is None else task.with_outputs(Task, out)

    def preflight(self, work, site, after, tasks):
        self.context.engine.preflight(work, self.lane, site, (*self.waits, *after), tasks)

    cdef int push(self, Node node, site, after, Outcome outcome) except -1:
        if self.waits:
            after = (*after, *self.waits) if node.is_marker else (*self.waits, *after)
        self.context.admit(node, self.lane, site, after, outcome, self)
        if self.roster is not None and not node.is_marker:
            self.roster.enlist(node)
            self.heaviest = max(self.heaviest, node.nbytes)
        return 0


cpdef Outcome new_task():
    return <Outcome>new_instance(Task)


class Launchable:
    def submit_to(self, stream, args, kwargs, site):
        raise NotImplementedError


cpdef submit_at(BaseStream stream, work, tuple args, dict kwargs, site):
    if stream is None or stream.context is None:
        raise TypeError("This is no device's stream. Make one with device.stream().")
    if not (PyFunction_Check(work) or type(work) is partial) and isinstance(work, Launchable):
        return work.submit_to(stream, args, kwargs, site)
    stream.context.engine.check_submitter()
    if stream.remote is not None or not callable(work) or is_async(work):
        return stream._submit_with_work(work, Arguments(stream, args, kwargs), site)
    cdef Outcome task = new_task()
    stream.push(new_call(stream, work, args, kwargs), site, (), task)
    return task


cpdef Node new_call(BaseStream stream, function, tuple args, dict kwargs):
    cdef Call call = Call.__new__(Call)
    call.kind, call.placement = FUNCTION, WORKER
    call.function, call.name = function, name_of(function)
    call.nbytes = weigh_arguments(args, kwargs)
    if call.nbytes >= 0:
        call.args, call.kwargs, call.layouts = args, kwargs or None, ()
    else:
        call.take(Arguments.__new__(Arguments, stream, args, kwargs))
    return call


@cython.final
cdef class Call(Node):
    """A plain function, on a worker."""

    cdef object function, name
    cdef tuple args, layouts
    cdef dict kwargs
    cdef Arguments arguments  # In place of `args` and `kwargs`, if any is to be replaced.

    def reads_as_it_writes(self):
        return True

    cdef take(self, Arguments arguments):
        self.arguments, self.nbytes = arguments, arguments.nbytes
        self.reads, self.writes = tuple(arguments.reads), tuple(arguments.writes)
        self.inputs, self.layouts = tuple(arguments.inputs), tuple(arguments.layouts)

    cdef run(self):
        cdef Arguments arguments = self.arguments
        mark_running(self)
        if arguments is not None:
            result = arguments.call(self.function)
        elif self.kwargs is None:
            result = self.function(*self.args)
        else:
            result = self.function(*self.args, **self.kwargs)
        return conclude(self, result, arguments)

    cdef void release(self) noexcept:
        if self.arguments is not None:
            self.arguments.release()
        self.function = self.args = self.kwargs = self.arguments = None

    cdef describe(self):
        return function_label(self.name, self.layouts, self.nbytes)


cpdef conclude(Node node, result, Arguments arguments):
    if PyCoro_CheckExact(result):
        return await_on_loop(node, result, None if arguments is None else arguments.close)
    return result if arguments is None else arguments.close(result)


def await_on_loop(node, coroutine, finish):
    return Continuation(node, lambda: coroutine, finish, coroutine.close).run(node)


@functools.lru_cache(maxsize=1024)
def function_label(name, layouts, nbytes):
    return Label(name, "function", layouts, nbytes)


cdef void set_running(Node node) except *:
    PyContextVar_Set(running, node)


cpdef mark_running(Node node):
    set_running(node)
    if get_value(async_library) is not None:  # It is anyio's word for the submitter's loop.
        PyContextVar_Set(async_library, None)


cpdef bint is_async(function) except -1:
    # The common kinds come first, since `inspect` takes longer than all the rest of a task.
    if type(function) is MethodType:
        function = function.__func__
    if PyFunction_Check(function) and not (ms_has_attributes(function) and function.__dict__):
        return ms_is_async(function) != 0
    if type(function) is BuiltinFunctionType or type(function) is ufunc or type(function) is type:
        return False
    if isinstance(function, partial):
        return is_async(function.func)
    if not inspect.isroutine(function):
        function = type(function).__call__
    return inspect.iscoroutinefunction(function)


cpdef str name_of(function):
    while not PyFunction_Check(function) and isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return type(function).__name__ if name is None else str(name)
