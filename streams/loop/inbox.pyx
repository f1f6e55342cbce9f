"""Waking an event loop, and a task in it. `inbox.pyi` says what each name does."""

cimport cython

from millstream.base.native cimport hold_back, insist, lock, raise_held, unlock

import contextvars
from collections import deque
from functools import partial

from millstream.base.log import log_error

cdef extern from *:
    """
    #ifdef __linux__
    #include <sys/eventfd.h>
    #include <unistd.h>
    #define ms_signal(descriptor) eventfd_write(descriptor, 1)
    #define ms_close(descriptor) close(descriptor)
    #else
    #define ms_signal(descriptor)
    #define ms_close(descriptor)
    #endif
    """
    void ms_signal(int descriptor)
    void ms_close(int descriptor)
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1

cdef object append = deque.append, popleft = deque.popleft


cdef class Inbox:
    def __cinit__(self):
        self.calls = deque()

    def post(self, function, *args):
        append(self.calls, partial(function, *args) if args else function)
        self.ring()
        raise_held()

    cdef void add(self, call) noexcept:
        """The half of `post` that may be done under the mutex. `ring` must follow."""
        append(self.calls, call)

    cdef void ring(self) noexcept:
        """Wake the loop, once for each batch."""
        lock()
        cdef bint was_woken = self.woken
        self.woken = True
        unlock()
        if not was_woken:
            insist(wake_loop, (self,))

    def answer(self):
        lock()
        self.woken = False
        unlock()
        self.drain()

    def answer_after(self, function, answer):
        lock()
        self.woken = True
        unlock()
        try:
            function()
        finally:
            answer()

    def answer_and_resume(self):
        cdef list flags = []
        self.resumable = flags
        try:
            self.answer()
        except BaseException as error:
            hold_back(error)
        self.resumable = None
        cdef Py_ssize_t position = 0
        try:
            raise_held()
            while position < len(flags):
                position += 1
                (<AsyncioFlag>flags[position - 1]).resume()
        finally:  # A task may raise KeyboardInterrupt, after which the loop may be run again.
            for flag in flags[position:]:
                (<AsyncioFlag>flag).resume_soon()

    cpdef drain(self):
        if self.calls and not self.draining:
            self.draining = True
            try:
                self.make_calls()
            finally:
                self.draining = False

    cdef int make_calls(self) except -1:
        for _ in range(len(self.calls)):  # Those that they post wait, so the loop gets its turn.
            call = popleft(self.calls)
            try:
                call()
            except Exception as error:  # One that escaped would end trio's whole run.
                log_error("Internal error in %r", call, error=error)
            except BaseException:
                self.calls.appendleft(call)
                self.ring()
                raise
        return 0

    def call_as_posted(self, function, *args):
        cdef bint was_draining = self.draining
        self.draining = True
        try:
            function(*args)
        finally:
            self.draining = was_draining


cdef class EventFile:
    cdef readonly int fd
    cdef bint is_open

    def __init__(self, int fd):
        self.fd, self.is_open = fd, True

    def __dealloc__(self):
        if self.is_open:
            ms_close(self.fd)

    def ring(self):
        ms_signal(self.fd)


def wake_loop(Inbox inbox):
    try:
        inbox.wake_loop()
    except (RuntimeError, ReferenceError):  # With the loop gone, nobody is left to tell.
        pass


@cython.final
cdef class AsyncioFlag:
    """To an asyncio task it is a future, of which it has the few methods that a task calls."""

    cdef public bint _asyncio_future_blocking
    cdef readonly bint abandoned
    cdef bint has_been_set
    cdef Inbox inbox
    cdef object loop
    cdef object wake_task, context  # Of the task that is waiting.
    cdef AsyncioFlag other  # For a second task that waits at the same time.

    def __cinit__(self, Inbox inbox, loop):
        self.inbox, self.loop = inbox, loop

    def is_set(self):
        return self.has_been_set

    def set(self):
        cdef AsyncioFlag flag = self
        while flag is not None:
            if not flag.has_been_set and flag.wake_task is not None:
                if self.inbox.resumable is None:
                    flag.resume_soon()
                else:
                    self.inbox.resumable.append(flag)
            flag.has_been_set = True
            flag = flag.other

    def wait(self):
        cdef AsyncioFlag flag = self
        while flag.wake_task is not None and not flag.has_been_set:
            if flag.other is None:
                flag.other = AsyncioFlag(self.inbox, self.loop)
            flag = flag.other
        flag.abandoned = False
        return flag

    cdef int resume(self) except -1:
        wake_task, context = self.wake_task, self.context
        self.wake_task = self.context = None
        PyContext_Enter(context)
        try:
            wake_task(self)
        finally:
            PyContext_Exit(context)
        return 0

    cdef int resume_soon(self) except -1:
        self.loop.call_soon(self.wake_task, self, context=self.context)
        self.wake_task = self.context = None
        return 0

    def __await__(self):
        return self

    def __iter__(self):
        return self

    def __next__(self):
        if self.has_been_set:
            raise StopIteration
        self._asyncio_future_blocking = True
        return self

    def get_loop(self):
        return self.loop

    def add_done_callback(self, wake_task, *, context=None):
        self.wake_task = wake_task
        self.context = contextvars.copy_context() if context is None else context

    def done(self):
        return self.has_been_set

    def result(self):
        return None

    def cancel(self, msg=None):
        """The task gets a cancelled future in its place, so that it can be waited for again."""
        if self.has_been_set or self.wake_task is None:
            return False
        cancelled = self.loop.create_future()
        cancelled.cancel(msg)
        self.loop.call_soon(self.wake_task, cancelled, context=self.context)
        self.wake_task, self.context, self.abandoned = None, None, True
        return True
