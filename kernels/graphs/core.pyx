"""A graph's steps, and the work that is done for each. `core.pyi` says what each name does."""

cimport cython
from cpython.contextvars cimport PyContext_CopyCurrent, PyContext_Enter, PyContext_Exit
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from millstream.base.native cimport array_data
from millstream.kernels.launch.core cimport (
    BaseDynamicCall,
    Binding,
    DynamicLaunch,
    new_dynamic_launch,
)
from millstream.kernels.loops.machine cimport MOST_ARRAYS, SCRATCH, Recipe, Routine, Sketch
from millstream.memory.core cimport (
    Dependents,
    DynamicOutput,
    Layout,
    Lease,
    Owner,
    Pending,
    Placed,
    Returns,
    Storage,
    gcd,
    lie_apart,
    magnitude,
    new_view,
    watch,
)
from millstream.memory.core cimport View as Buffer
from millstream.streams.core cimport BaseStream

import contextvars
import gc
import operator

import numpy as np

from millstream.base.sites import quote
from millstream.kernels.graphs.ambient import set_since, under, watched_errors
from millstream.memory.core import layout_of, patterned
from millstream.memory.history.byteset import ByteSet, overlap
from millstream.streams.engine.failure import add_note

cdef extern from *:
    void PyObject_GC_UnTrack(void *value)

include "steps.pxi"
include "record/tape.pxi"
include "record/accesses.pxi"
include "passes/survey.pxi"
include "passes/repeats.pxi"
include "passes/arena.pxi"
include "replay/listing.pxi"
include "replay/dynamic.pxi"
