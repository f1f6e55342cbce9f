"""Shared memory. `arena.pyi` says what each name does."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_FillInfo, PyBuffer_Release
from cpython.buffer cimport PyObject_GetBuffer
from cpython.exc cimport PyErr_SetFromErrno
from libc.string cimport memcpy

from millstream.base.native cimport lock, unlock

cdef extern from * nogil:
    """
    #ifdef _WIN32
    #define ms_map(descriptor, size) NULL
    #define ms_unmap(address, size)
    #else
    #include <sys/mman.h>
    static char *ms_map(int descriptor, size_t size) {
        void *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
        return address == MAP_FAILED ? NULL : address;
    }
    #define ms_unmap munmap
    #endif
    #ifdef __linux__
    #include <sched.h>
    #define ms_core sched_getcpu
    #else
    #define ms_core() -1
    #endif
    """
    int ms_core()
    char *ms_map(int descriptor, size_t size)
    void ms_unmap(char *address, size_t size)

cdef enum:
    BRIEF_COPY = 1 << 16  # Bytes. For fewer, letting go of the GIL would cost more than the copy.


@cython.final
cdef class Arena:
    cdef char *address
    cdef readonly Py_ssize_t size, views

    def __cinit__(self, int descriptor, Py_ssize_t size):
        self.address, self.size = ms_map(descriptor, size), size
        if self.address is NULL:
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        if self.address is not NULL:
            with nogil:
                ms_unmap(self.address, self.size)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.address, self.size, False, flags)
        lock()
        self.views += 1
        unlock()

    def __releasebuffer__(self, Py_buffer *view):
        lock()
        self.views -= 1
        unlock()


def copy(target, source):
    cdef Py_buffer to, given
    PyObject_GetBuffer(target, &to, PyBUF_WRITABLE)
    try:
        PyObject_GetBuffer(source, &given, PyBUF_SIMPLE)
        try:
            if given.len > to.len:
                raise ValueError(f"{given.len} bytes don't fit in {to.len}.")
            if given.len < BRIEF_COPY:
                memcpy(to.buf, given.buf, given.len)
            else:
                with nogil:
                    memcpy(to.buf, given.buf, given.len)
            return given.len
        finally:
            PyBuffer_Release(&given)
    finally:
        PyBuffer_Release(&to)


def current_core():
    return ms_core()
