# cython: boundscheck=False, wraparound=False
"""Runs inner loops on raw memory, without the GIL. `machine.pyi` says what each name does.

It needs none of NumPy's headers. It relies on the layout of a capsule that NumPy documents and
names by version, and on three things that are fixed in NumPy 2's ABI: where an array keeps its
address, where a scalar keeps its value, and one entry of the table of ufunc functions.
"""

cimport cython
from cpython.exc cimport PyErr_Occurred
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport fabs
from libc.string cimport memcpy, memset

from millstream.base.native cimport array_data
from millstream.memory.core cimport lie_apart, magnitude, packed_layout

import sys

import numpy as np

from millstream.memory.core import layout_of
from millstream.memory.views import out_of_bounds
from millstream.streams.engine.failure import cancelled


cdef extern from "moves.h" nogil:
    const char *MS_CAST_TYPES
    InnerLoop ms_copy, ms_choose, power_of_float, power_of_double
    InnerLoop ms_casts[11][11]


cdef extern from "masks.h" nogil:
    InnerLoop ms_select, ms_assign
    Py_ssize_t ms_count_true(char *mask, Py_ssize_t length, Py_ssize_t stride)


cdef extern from "processor.h" nogil:
    int ms_take_errors()
    void *ms_this_thread()
    bint ms_has_raised(void *thread)
    bint ms_is_set(bint *flag)
    void ms_prefetch(char *address)


cdef enum:
    GIVE_FLOATING_POINT_ERRORS = 46

ctypedef int (*GiveErrors)(const char *, int) except -1

cdef object ndarray = np.ndarray
# The table is private. If NumPy moves it, no loop is used, and the ufuncs themselves are called.
cdef object table = getattr(sys.modules.get("numpy._core._multiarray_umath"), "_UFUNC_API", None)
cdef GiveErrors give_errors = NULL
if table is not None:
    give_errors = <GiveErrors>(
        <void **>PyCapsule_GetPointer(table, NULL)
    )[<int>GIVE_FLOATING_POINT_ERRORS]

AVAILABLE = table is not None and hasattr(np.ufunc, "_get_strided_loop")
CAST_TYPES = tuple(map(np.dtype, MS_CAST_TYPES.decode("ascii").split()))

include "loop.pxi"
include "nest.pxi"
include "recipes.pxi"
include "masked.pxi"
include "routine.pxi"
