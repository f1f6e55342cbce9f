"""What tracing and race checking do at every submit. `observers.pyi` says what each name does."""

cimport cython
from cpython.contextvars cimport get_value

from millstream.memory.core cimport Region, Storage, Strand, strand_of
from millstream.streams.engine.core cimport NO_TIME, Node, Observer, Scheduler

import bisect
import operator
import weakref
from collections import deque
from contextvars import ContextVar

from millstream.streams.engine.work import Kind
from millstream.tracing.record import records

cdef object POOL = Kind.POOL, HOLD = Kind.HOLD, FORK = Kind.FORK

include "checks/order.pxi"
include "tracer.pxi"
