"""What tracing and race checking do at every submit. `observers.pyi` says what each name does."""

cimport cython
from cpython.contextvars cimport get_value

from millstream.memory.core cimport Region, Storage, Strand, strand_of
from millstream.streams.engine.core cimport NO_TIME, Node, Observer, Scheduler

import bisect
import operator
import weakref
from collections import deque

from millstream.streams.engine.work import Kind, State
from millstream.tracing.record import records
from millstream.tracing.record.spans import current_span

cdef object POOL = Kind.POOL, HOLD = Kind.HOLD, FORK = Kind.FORK
cdef tuple NEVER_RUN = (State.DROPPED, State.DISCARDED)
cdef tuple UNDER_WAY = (State.RUNNING, State.SUSPENDED, State.ISSUED)

include "checks/order.pxi"
include "tracer.pxi"
