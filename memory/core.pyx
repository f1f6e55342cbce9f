# cython: boundscheck=False, wraparound=False
"""A buffer's layout, its views and its history. `core.pyi` says what each name does."""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.slice cimport PySlice_AdjustIndices, PySlice_Unpack
from cpython.weakref cimport PyWeakref_NewRef

from millstream.base.native cimport array_data, inside, lock, new_instance, unlock

import threading
import weakref
from collections import deque

from millstream.memory.history.byteset import ByteSet, overlap
from millstream.memory.history.footprints import EVERYTHING, Footprint
from millstream.memory.history.view_index import ViewIndex
from millstream.memory.read_only import ELEMENT as ELEMENT_IS_READ_ONLY
from millstream.memory.spec import ALIGNMENT, Spec

import numpy as np

include "layout.pxi"
include "history.pxi"
include "many_views.pxi"
include "lease.pxi"
include "places.pxi"
include "view.pxi"
include "operators.pxi"
include "aliases.pxi"
