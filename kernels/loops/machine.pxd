cimport cython
from cpython.object cimport PyObject

from millstream.memory.core cimport Layout
from millstream.streams.engine.core cimport Node

cdef enum:
    MOST_ARRAYS = 4
    MOST_AXES = 8
    MOST_NESTS = 3  # For one call of an op.
    ALL_ERRORS = 15  # The floating-point ones, as NumPy numbers them.

cdef enum:  # The origins other than the positions in an `Origins`.
    ABSOLUTE = -1
    OWN = -2  # The nest itself, for one of its numbers.
    SCRATCH = -3  # The running thread's, for a tile that nothing else reads.

ctypedef int (*InnerLoop)(
    void *, char *const *, const Py_ssize_t *, const Py_ssize_t *, void *
) noexcept nogil

cdef struct Function:
    InnerLoop loop
    void *context
    void *data

cdef struct Inner:
    Function function
    int arrays
    Function conversions[MOST_ARRAYS]  # For each operand that has to be cast first.
    Py_ssize_t sizes[MOST_ARRAYS]  # Of the elements that the function takes.

cdef union Number:
    float single
    double wide
    long long whole
    char raw[16]

cdef struct Place:
    PyObject *layout  # NULL for an operand that is a number, until a recipe has placed it.
    Py_ssize_t offset
    int origin
    int alignment  # What the origin's address is a multiple of.
    Number number

cdef struct Axis:
    Py_ssize_t length
    Py_ssize_t strides[MOST_ARRAYS]

cdef struct Nest:  # A loop, with the axes around it. A routine keeps only those that it has.
    Inner *inner
    PyObject *name  # For reports of floating-point errors, as bytes. NULL if it sets none.
    int owner
    unsigned char axes, watched, indexed_axis
    unsigned char converted, packed, indexed, fetched  # Each has a bit for each array.
    int origins[MOST_ARRAYS]
    Py_ssize_t offsets[MOST_ARRAYS]
    Py_ssize_t lengths[4]  # These two are the loop's own arguments.
    Py_ssize_t strides[9]
    # With any that is `indexed`, the last array holds the number of the row that it is to take.
    Py_ssize_t rows, row_stride
    Number numbers[2]
    Axis outer[MOST_AXES]

cdef struct Sketch:  # One call of an op: its operands and then its output, and how it is run.
    Place places[MOST_ARRAYS]
    bint is_tile  # Whether it is one of several that have the same axes, and are run in tiles.
    int count
    double nanoseconds
    Nest nests[MOST_NESTS]

@cython.final
cdef class Loop:
    cdef Inner inner
    cdef object kept
    cdef bytes name
    cdef tuple forms  # For each array, the layout of one element, as it is given.
    cdef readonly bint exact
    cdef bint is_quick, spreads

cdef class Recipe:
    cdef readonly bint is_eager
    cdef Layout infer(self, tuple forms, Layout out, dtype)
    cdef Layout measure(self, Sketch *sketch)
    cdef bint lay(self, tuple operands, Sketch *sketch) except -1

@cython.final
cdef class Origins:
    cdef char **addresses

@cython.final
cdef class Routine:
    cdef char *code
    cdef Py_ssize_t room
    cdef Py_ssize_t width, height, across, down  # Of a tile, and the tiles along the last two axes.
    cdef readonly Py_ssize_t end, tiles
    cdef readonly double nanoseconds
    cdef Py_ssize_t scratch
    cdef list owners
    cdef int append(self, Sketch *sketch, owner, int watched) except -1
    cpdef run(self, Origins origins, Node node, Py_ssize_t start=*, Py_ssize_t stop=*)
    cdef Nest *nest_at(self, Py_ssize_t position) noexcept nogil

cdef int run_sketch(Sketch *sketch) except -1
