cimport cython

from millstream.kernels.loops.machine cimport Recipe
from millstream.memory.core cimport Layout, Operator
from millstream.streams.core cimport BaseStream
from millstream.streams.engine.core cimport Node, Outcome

cdef class Launcher

@cython.final
cdef class Binding:
    cdef readonly str name
    cdef readonly object call, placement, check, by_block
    cdef readonly Recipe recipe
    cdef public object family
    cdef readonly tuple outputs, scratch, cleans, gates
    cdef readonly bint several, simple, by_position, built_in, on_host, is_shared
    cdef readonly long long nbytes, weight
    cdef readonly int threads
    cdef bint alone, backed_off, has_eager_recipe
    cdef object known_label

    # The rest is the cache's.
    cdef public object key, tie
    cdef public tuple needs
    cdef public long long kept_bytes, last_use
    cdef Py_ssize_t place  # Among its recent ones.
    cdef object __weakref__

    cdef int weigh(self, forms, Py_ssize_t first) except -1
    cdef Binding fitted(self, tuple key)

cdef class PlanIndex:
    cdef readonly dict by_key
    cdef readonly long long hits
    cdef long long ticks
    cdef dict by_family, dynamic_calls
    cdef list recent  # Found without making a key.
    cpdef stamp(self, Binding binding, bint is_hit)
    cpdef Binding fit(self, key)
    cdef Binding look_up(self, Launcher kernel, tuple operands, Layout out, options)

cdef class Launcher(Operator):
    cdef public object token, arguments, view
    cdef public dict spellings
    cdef public bint plain, bounded, pure, may_alias, scalars, reads_lengths
    cdef tuple assigning  # The dtype that `assign` last had, and the options for it.
    cdef launch(
        self, tuple args, out, stream, dict attributes, site, PlanIndex plans, Outcome task
    )
    cdef BaseStream choose_stream(self, given, list buffers, tuple args, dict keywords, out)

cdef class BaseDynamicCall:
    cdef public Launcher kernel
    cdef public PlanIndex plans
    cdef public object name, options
    cdef public tuple gates, outlines
    cdef public Layout number
    cdef public bint several, is_usual, binds_at_submit

@cython.final
cdef class DynamicLaunch(Node):
    cdef BaseDynamicCall dynamic_call
    cdef Binding binding
    cdef tuple operands  # Places and numbers.
    cdef tuple outs  # The places of `out=`, or None.
    cdef tuple outputs  # Otherwise, a `DynamicOutput` for each of its call's outlines.
    cdef object watches  # For a user's kernel: the operands' aliases, and then the outputs'.
    cdef object general  # Its `GeneralRun`, if it has needed one.
    cdef object later_label
    cdef int note_shapes(self, tuple operands) except -1
    cdef int perform(self, Node task) except -1
    cdef bint run_simply(self, Node task, tuple operands, tuple outs) except -1

cdef DynamicLaunch new_dynamic_launch(BaseDynamicCall call, Binding binding, tuple operands)
