"""From a collective's call to its transport, and back. `core.pyi` says what each name does."""

cimport cython

from millstream.memory.core cimport DynamicOutput, View
from millstream.streams.core cimport BaseContext, BaseStream
from millstream.streams.engine.core cimport Outcome

import contextlib

import numpy as np

from millstream.base.errors import ClosedError, MillstreamError
from millstream.kernels.collectives.plan import CollectivePlan
from millstream.memory.buffer import Buffer as PublicBuffer
from millstream.streams.engine.failure import Failure, cancelled, summary
from millstream.streams.engine.loans import Loan
from millstream.streams.engine.work import PENDING, Kind, Work
from millstream.streams.task import Task

cdef object COLLECTIVE = Kind.COLLECTIVE, Buffer = PublicBuffer

include "parts.pxi"
include "work.pxi"
include "participation.pxi"
