"""Runs inner loops on raw memory, without the GIL. `machine.pyi` says what each name does.

It needs none of NumPy's headers. It relies on the layout of a capsule that NumPy documents and
names by version, and on two things that are fixed in NumPy 2's ABI: where an array keeps its
address, and one entry of the table of ufunc functions.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport fabs
from libc.stdint cimport uintptr_t

from millstream.base.native cimport array_data
from millstream.streams.engine.core cimport Node

import sys

import numpy as np


cdef extern from "moves.h" nogil:
    const char *MS_CAST_TYPES
    InnerLoop ms_copy, ms_choose
    InnerLoop ms_casts[11][11]


cdef extern from * nogil:
    """
    #include <fenv.h>
    #define MS_ERRORS (FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID)

    /* Returns the thread's floating-point errors, as NumPy numbers them, and clears them. */
    static inline int ms_take_errors(void) {
        int raised = fetestexcept(MS_ERRORS);
        if (!raised) return 0;
        feclearexcept(MS_ERRORS);
        return !!(raised & FE_DIVBYZERO) | !!(raised & FE_OVERFLOW) << 1
            | !!(raised & FE_UNDERFLOW) << 2 | !!(raised & FE_INVALID) << 3;
    }

    #define ms_is_set(flag) (*(volatile int *)(flag))
    #ifdef __GNUC__
    #define ms_prefetch(address) __builtin_prefetch(address, 0, 2)
    #else
    #define ms_prefetch(address)
    #endif
    """
    int ms_take_errors()
    bint ms_is_set(bint *flag)
    void ms_prefetch(char *address)


cdef enum:
    MOST_ARRAYS = 4
    CHUNK = 1024  # Elements that are cast at a time. They stay in the first-level cache.
    LINE = 64  # Of the cache, in bytes.
    GIVE_FLOATING_POINT_ERRORS = 46


ctypedef int (*GiveErrors)(const char *, int) except -1


cdef struct CallInfo:  # What a capsule named "numpy_1.24_ufunc_call_info" holds.
    Function function
    unsigned char needs_gil
    unsigned char sets_no_errors


cdef struct Geometry:
    Function function
    int arrays
    int axes
    bint converts
    Py_ssize_t *lengths  # These two are the loop's own arguments.
    Py_ssize_t *strides
    Py_ssize_t *outer  # For each axis around the loop: its length, then each array's stride.
    # If `rows` isn't zero, the last array is an index, which picks a row of those that are
    # `indexed`.
    bint indexed[MOST_ARRAYS]
    Py_ssize_t rows
    Py_ssize_t row_stride
    Function conversions[MOST_ARRAYS]
    Py_ssize_t sizes[MOST_ARRAYS]  # Of an element after its conversion.


cdef struct Call:
    Geometry *geometry
    int watched
    int origins[MOST_ARRAYS]
    Py_ssize_t offsets[MOST_ARRAYS]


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


def report(str name, int errors):
    give_errors(name.encode(), errors)


cdef char *address(array) except? NULL:
    if type(array) is not ndarray:
        raise TypeError(f"A compiled loop takes NumPy's arrays, not a {type(array).__name__}.")
    return array_data(array)


cdef void *allocate(list kept, Py_ssize_t nbytes) except NULL:
    """Zeroed memory that lasts as long as the list."""
    kept.append(bytearray(nbytes + 1))
    return PyByteArray_AS_STRING(kept[-1])


cdef Py_ssize_t *integers(list kept, values) except NULL:
    cdef Py_ssize_t *made = <Py_ssize_t *>allocate(kept, len(values) * sizeof(Py_ssize_t))
    cdef Py_ssize_t at
    for at, value in enumerate(values):
        made[at] = value
    return made


@cython.final
cdef class Loop:
    @staticmethod
    def of_ufunc(capsule):
        cdef CallInfo *info = <CallInfo *>PyCapsule_GetPointer(
            capsule, "numpy_1.24_ufunc_call_info"
        )
        if info.needs_gil:
            raise ValueError("This loop needs the GIL.")
        cdef Loop made = Loop()
        made.function, made.capsule = info.function, capsule
        made.sets_errors = not info.sets_no_errors
        return made

    @staticmethod
    def copy(size_t size):
        return own_loop(ms_copy, size, False)

    @staticmethod
    def choose(size_t size):
        return own_loop(ms_choose, size, False)

    @staticmethod
    def cast(source, target):
        cdef int row = CAST_TYPES.index(source), column = CAST_TYPES.index(target)
        return own_loop(ms_casts[row][column], 0, True)


cdef Loop own_loop(InnerLoop loop, size_t size, bint sets_errors):
    cdef Loop made = Loop()
    made.function.loop, made.function.data, made.sets_errors = loop, <void *>size, sets_errors
    return made


@cython.final
cdef class Nest:
    cdef Geometry geometry
    cdef list kept

    def __init__(
        self, Loop loop, int arrays, lengths, strides, outer, conversions, lookup=((), 0, 0)
    ):
        cdef Geometry *geometry = &self.geometry
        if arrays > MOST_ARRAYS or any([size > 8 for _, size in conversions.values()]):
            raise ValueError("The loop has too many arrays, or converts to too wide a dtype.")
        self.kept = [loop, dict(conversions)]
        geometry.function, geometry.arrays, geometry.axes = loop.function, arrays, len(outer)
        geometry.lengths = integers(self.kept, lengths)
        geometry.strides = integers(self.kept, strides)
        geometry.outer = integers(self.kept, [n for size, steps in outer for n in (size, *steps)])
        indexed, geometry.rows, geometry.row_stride = lookup
        for place in indexed:
            geometry.indexed[place] = True
        geometry.converts = bool(conversions)
        for place, (conversion, size) in conversions.items():
            geometry.conversions[place] = (<Loop?>conversion).function
            geometry.sizes[place] = size


cdef inline void invoke(
    Function *function, char **arrays, Py_ssize_t *lengths, Py_ssize_t *strides
) noexcept nogil:
    function.loop(function.context, arrays, lengths, strides, function.data)


cdef void convert_and_invoke(Geometry *geometry, char **arrays) noexcept nogil:
    cdef double buffers[MOST_ARRAYS][CHUNK]
    cdef char *pieces[MOST_ARRAYS]
    cdef char *pair[2]
    cdef Py_ssize_t strides[MOST_ARRAYS]
    cdef Py_ssize_t pair_strides[2]
    cdef Py_ssize_t done = 0, count
    cdef int at
    while done < geometry.lengths[0]:
        count = min(<Py_ssize_t>CHUNK, geometry.lengths[0] - done)
        for at in range(geometry.arrays):
            strides[at] = geometry.strides[at]
            pieces[at] = arrays[at] + done * strides[at]
            if geometry.conversions[at].loop:
                pair[0], pair[1] = pieces[at], <char *>buffers[at]
                pair_strides[0], pair_strides[1] = strides[at], geometry.sizes[at]
                if strides[at] or not done:  # One value that is repeated is there already.
                    invoke(&geometry.conversions[at], pair, &count, pair_strides)
                pieces[at], strides[at] = pair[1], pair_strides[1]
        invoke(&geometry.function, pieces, &count, strides)
        done += count


cdef char *descend(Geometry *geometry, char **arrays, int axis) noexcept nogil:
    cdef char *moved[MOST_ARRAYS]
    cdef char *wrong
    cdef Py_ssize_t *outer = geometry.outer + axis * (1 + geometry.arrays)
    cdef Py_ssize_t index
    cdef int at
    for index in range(outer[0]):
        for at in range(geometry.arrays):
            moved[at] = arrays[at] + index * outer[1 + at]
        wrong = visit(geometry, moved, axis + 1)
        if wrong:
            return wrong
    return NULL


cdef inline char *visit(Geometry *geometry, char **arrays, int axis) noexcept nogil:
    """Stops at an index that is out of bounds, and returns its address. It may change `arrays`."""
    cdef Py_ssize_t row
    cdef int at
    if axis < geometry.axes:
        return descend(geometry, arrays, axis)
    if geometry.rows:
        row = (<Py_ssize_t *>arrays[geometry.arrays - 1])[0]
        if not -geometry.rows <= row < geometry.rows:
            return arrays[geometry.arrays - 1]
        row = (row + geometry.rows if row < 0 else row) * geometry.row_stride
        for at in range(geometry.arrays):
            if geometry.indexed[at]:
                arrays[at] += row
    if geometry.converts:
        convert_and_invoke(geometry, arrays)
    else:
        invoke(&geometry.function, arrays, geometry.lengths, geometry.strides)
    return NULL


cdef inline int perform(Call *call, char **origins, char **wrong) noexcept nogil:
    """Returns the errors that are watched for. Some loops clear them, so each call is asked."""
    cdef char *arrays[MOST_ARRAYS]
    cdef int at
    for at in range(MOST_ARRAYS):
        arrays[at] = origins[call.origins[at]] + call.offsets[at]
    wrong[0] = visit(call.geometry, arrays, 0)
    return ms_take_errors() & call.watched


@cython.final
cdef class Routine:
    cdef Call *calls
    cdef Py_ssize_t count, origins
    cdef Py_ssize_t *slots
    cdef list kept

    def __init__(self, slots, calls):
        cdef Call *call
        self.kept, self.count, self.origins = [], len(calls), len(slots)
        self.slots = integers(self.kept, slots)
        call = self.calls = <Call *>allocate(self.kept, len(calls) * sizeof(Call))
        for nest, places, watched in calls:
            self.kept.append(nest)
            call.geometry, call.watched = &(<Nest?>nest).geometry, watched
            for at, (origin, offset) in enumerate(places):
                call.origins[at], call.offsets[at] = origin, offset
            call += 1

    cdef char **locate(self, list table, list kept) except NULL:
        cdef char **origins = <char **>allocate(kept, self.origins * sizeof(char *))
        cdef Py_ssize_t at
        for at in range(self.origins):
            origins[at] = address(table[self.slots[at]])
        return origins

    def run(self, list table, Node node not None, Py_ssize_t start, Py_ssize_t stop, bint brief):
        cdef list kept = []
        cdef char **origins = self.locate(table, kept)
        cdef bint *cancelled = &node.cancel_requested
        cdef char *wrong = NULL
        cdef int errors
        stop = min(stop, self.count)
        if brief:
            errors = self.advance(origins, &start, stop, cancelled, &wrong)
        else:
            with nogil:
                errors = self.advance(origins, &start, stop, cancelled, &wrong)
        return start, errors, (<Py_ssize_t *>wrong)[0] if wrong else None

    cdef int advance(
        self, char **origins, Py_ssize_t *position, Py_ssize_t stop, bint *cancelled, char **wrong
    ) noexcept nogil:
        cdef Py_ssize_t at = position[0]
        cdef int errors = 0
        ms_take_errors()
        while at < stop and not (errors or wrong[0] or ms_is_set(cancelled)):
            errors = perform(&self.calls[at], origins, wrong)
            at += 1
        position[0] = at
        return errors


@cython.final
cdef class Sweep:
    cdef Routine body, edge
    cdef Py_ssize_t axes
    cdef Py_ssize_t *grid
    cdef Py_ssize_t *ahead
    cdef Py_ssize_t *strides
    cdef list kept

    def __init__(self, Routine body not None, Routine edge not None, grid, strides, ahead):
        self.body, self.edge, self.axes, self.kept = body, edge, len(grid), []
        self.ahead = integers(self.kept, ahead)
        self.grid = integers(self.kept, grid)
        self.strides = integers(self.kept, [stride for each in strides for stride in each])

    @cython.cdivision(True)
    def run(self, list table, Node node not None, Py_ssize_t start, Py_ssize_t stop):
        cdef list kept = []
        cdef Py_ssize_t count = self.body.origins, tile, rest, axis, index, at
        cdef char **origins = self.body.locate(table, kept)
        cdef char **moved = <char **>allocate(kept, count * sizeof(char *))
        cdef int *errors = <int *>allocate(kept, self.body.count * sizeof(int))
        cdef bint *cancelled = &node.cancel_requested
        cdef Py_ssize_t row = self.grid[self.axes - 1]
        cdef Call *calls
        cdef char *unused  # Elementwise calls have no indices.
        with nogil:
            ms_take_errors()
            for tile in range(start, stop):
                if ms_is_set(cancelled):
                    break
                for at in range(count):
                    moved[at] = origins[at]
                rest = tile
                for axis in range(self.axes - 1, -1, -1):
                    rest, index = rest // self.grid[axis], rest % self.grid[axis]
                    for at in range(count):
                        moved[at] += index * self.strides[at * self.axes + axis]
                calls = self.edge.calls if tile % row == row - 1 else self.body.calls
                for at in range(self.body.count):
                    self.fetch(moved, at)
                    errors[at] |= perform(&calls[at], moved, &unused)
        return [(at, errors[at]) for at in range(self.body.count) if errors[at]]

    @cython.cdivision(True)
    cdef inline void fetch(self, char **origins, Py_ssize_t call) noexcept nogil:
        """Ask for one call's share of the next tile, so that memory is busy while loops compute."""
        cdef Py_ssize_t at, line, size, calls = self.body.count
        for at in range(self.body.origins):
            size = self.ahead[at]
            for line in range(size * call // calls // LINE, size * (call + 1) // calls // LINE):
                ms_prefetch(origins[at] + size + line * LINE)


cdef union Number:
    float single
    double wide


@cython.final
cdef class Direct:
    def __init__(self, function, str name, Loop loop not None, Py_ssize_t length, sizes, strides):
        self.function, self.name, self.loop, self.length = function, name.encode(), loop, length
        self.last = len(sizes) - 1
        for at in range(len(sizes)):
            self.sizes[at], self.strides[at] = sizes[at], strides[at]

    def resized(self, Py_ssize_t length):
        cdef Direct made = Direct.__new__(Direct)
        made.function, made.name, made.loop = self.function, self.name, self.loop
        made.length, made.last = length, self.last
        made.sizes, made.strides = self.sizes, self.strides
        return made

    def __call__(self, *operands, out):
        self.call(operands, out)

    cdef int call(self, tuple operands, out) except -1:
        cdef char *addresses[3]
        cdef Py_ssize_t at
        for at in range(self.last):
            addresses[at] = array_data(operands[at]) if type(operands[at]) is ndarray else NULL
        addresses[self.last] = address(out)
        if not self.run(addresses, operands):
            self.function(*operands, out=out)
        return 0

    cdef bint run(self, char **addresses, tuple operands) except -1:
        """An address is NULL for a Python number. False, with nothing done, if NumPy must do it."""
        cdef Number number
        cdef Py_ssize_t at
        if <uintptr_t>addresses[self.last] & (self.sizes[self.last] - 1):
            return False
        for at in range(self.last):
            if addresses[at] is not NULL:
                if not self.suits(addresses[at], at, addresses[self.last]):
                    return False
            elif convert(operands[at], self.sizes[at], &number):
                addresses[at] = <char *>&number
            else:
                return False
        ms_take_errors()
        invoke(&self.loop.function, addresses, &self.length, self.strides)
        cdef int errors = ms_take_errors()
        if errors and self.loop.sets_errors:
            give_errors(self.name, errors)
        return True

    cdef bint suits(self, char *operand, Py_ssize_t at, char *out) noexcept:
        """Whether it is aligned, and either the output itself or apart from it."""
        cdef Py_ssize_t size = self.sizes[at], out_size = self.sizes[self.last]
        cdef Py_ssize_t span = (self.length - 1) * self.strides[at] + size
        if <uintptr_t>operand & (size - 1):
            return False
        if operand == out and size == out_size and span == self.length * size:
            return True
        return operand + span <= out or out + self.length * out_size <= operand


cdef bint convert(operand, Py_ssize_t size, Number *number) except -1:
    """Whether a Python number is one that NumPy would convert just so, with no warning."""
    if not (type(operand) is float or (type(operand) is int and -(2**24) < operand < 2**24)):
        return False
    cdef double value = operand
    if size == sizeof(double):
        number.wide = value
        return True
    number.single = <float>value
    return value == 0 or FLT_MIN <= fabs(value) <= FLT_MAX
