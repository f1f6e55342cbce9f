# Laying a loop over arrays in the way that gives NumPy's bits, and running it.

cdef enum:
    CHUNK = 1024  # Elements that are cast at a time. They stay in the first-level cache.
    SHORT_ROW = 16  # NumPy gathers shorter ones into a buffer, which beats a call for each.
    MANY_ROWS = 1024

# Guesses at times, in nanoseconds.
cdef double CALL = 10, QUICK_BYTE = 1.0 / 32, SLOW_BYTE = 1.0 / 2, STRIDED_ELEMENT = 1


cdef inline Py_ssize_t stride_along(Layout layout, Py_ssize_t from_last) noexcept:
    """As it is broadcast."""
    cdef Py_ssize_t axis = layout.ndim - 1 - from_last
    return layout.steps[axis] if axis >= 0 and layout.lengths[axis] > 1 else 0


cdef inline void sort_axes(Axis *axes, int count, int by) noexcept:
    """From the outermost in the memory of one array to the innermost."""
    cdef int at, to
    for at in range(1, count):
        for to in range(at, 0, -1):
            if magnitude(axes[to - 1].strides[by]) >= magnitude(axes[to].strides[by]):
                break
            axes[to - 1], axes[to] = axes[to], axes[to - 1]


cdef int merge_axes(Axis *axes, int count, int arrays) noexcept:
    """Leave as few as walk the same elements in the same order, and return how many those are."""
    cdef int kept = 0, axis, at
    cdef bint follows
    for axis in range(count):
        if axes[axis].length == 1:
            continue
        follows = kept > 0
        for at in range(arrays if follows else 0):
            follows &= axes[kept - 1].strides[at] == axes[axis].strides[at] * axes[axis].length
        if follows:
            kept -= 1
            axes[axis].length *= axes[kept].length
        axes[kept] = axes[axis]
        kept += 1
    return kept


cdef inline bint is_usable(Place *place) noexcept:
    cdef Py_ssize_t bits = place.alignment | place.offset | (<Layout>place.layout).grain
    return (<Layout>place.layout).is_inline and not bits & ((<Layout>place.layout).alignment - 1)


cdef inline bint is_clear_of(Place *operand, Place *out, bint or_same) noexcept:
    """Otherwise NumPy might copy the operand first."""
    if operand.origin != out.origin:
        return True
    if or_same and operand.offset == out.offset and operand.layout == out.layout:
        return True
    return lie_apart(<Layout>operand.layout, <Layout>out.layout, out.offset - operand.offset)


cdef Nest *begin_nest(Sketch *sketch, Loop loop, Place **places, int arrays) noexcept:
    """The next nest, but for its axes. NULL if it would have too many numbers."""
    cdef Nest *nest = &sketch.nests[sketch.count]
    cdef int at, numbers = 0
    nest.inner, nest.name = &loop.inner, NULL if loop.name is None else <PyObject *>loop.name
    nest.converted = nest.packed = nest.indexed = nest.fetched = 0
    for at in range(arrays, MOST_ARRAYS):
        nest.origins[at], nest.offsets[at] = ABSOLUTE, 0
    for at in range(arrays):
        nest.origins[at], nest.offsets[at] = places[at].origin, places[at].offset
        if places[at].origin == OWN:
            if numbers == 2:
                return NULL
            nest.numbers[numbers] = places[at].number
            nest.offsets[at] = <char *>&nest.numbers[numbers] - <char *>nest
            numbers += 1
        nest.converted |= (loop.inner.conversions[at].loop != NULL) << at
    sketch.count += 1
    return nest


cdef bint end_nest(Sketch *sketch, Nest *nest, Loop loop, Axis *axes, int count) noexcept:
    """The last axis is the loop's own. False if NumPy would be quicker."""
    cdef Py_ssize_t length = axes[count - 1].length, widest = 0, rows = 1
    cdef double each = 0
    cdef int at
    nest.axes, nest.lengths[0] = count - 1, length
    for at in range(count - 1):
        nest.outer[at] = axes[at]
        rows *= axes[at].length
    memcpy(nest.strides, axes[count - 1].strides, sizeof(axes.strides))
    for at in range(loop.inner.arrays if length > 1 else 0):
        widest = max(widest, loop.inner.sizes[at])
        if magnitude(nest.strides[at]) > loop.inner.sizes[at]:
            each = STRIDED_ELEMENT
        if loop.spreads and not nest.strides[at] and length > 64 and widest <= 8:
            nest.converted |= (at < loop.inner.arrays - 1) << at
    each += widest * (QUICK_BYTE if loop.is_quick else SLOW_BYTE)
    sketch.nanoseconds += rows * (CALL + length * each)
    return sketch.is_tile or length >= SHORT_ROW or rows <= MANY_ROWS


cdef bint lay_elementwise(Sketch *sketch, Loop loop, Place **places) noexcept:
    """The last place is the output."""
    cdef int last = loop.inner.arrays - 1, at, axis
    cdef Layout out = <Layout>places[last].layout
    cdef int count = out.ndim
    cdef Axis axes[MOST_AXES]
    for at in range(last + 1):
        if not is_usable(places[at]) or (<Layout>places[at].layout).ndim > out.ndim:
            return False
        if not (sketch.is_tile or at == last or is_clear_of(places[at], places[last], True)):
            return False
        for axis in range(count):
            axes[axis].length = out.lengths[axis]
            axes[axis].strides[at] = stride_along(<Layout>places[at].layout, count - 1 - axis)
    if count > 1 and not sketch.is_tile:
        sort_axes(axes, count, last)
        count = merge_axes(axes, count, last + 1)
    if out.count == 1:
        count, axes[0].length = 1, 1
        for at in range(last + 1):
            axes[0].strides[at] = (<Layout>places[at].layout).itemsize
    if not loop.exact:
        if not is_numpys_path(loop, places, axes, count):
            return False
    elif count > 1 and not sketch.is_tile:
        if axes[count - 1].length < min(<Py_ssize_t>SHORT_ROW, axes[count - 2].length // 4):
            axes[count - 1], axes[count - 2] = axes[count - 2], axes[count - 1]
    cdef Nest *nest = begin_nest(sketch, loop, places, last + 1)
    return nest != NULL and end_nest(sketch, nest, loop, axes, count)


cdef bint is_numpys_path(Loop loop, Place **places, Axis *axes, int count) noexcept:
    """Whether the loop takes the path that it would from NumPy, which buffers as it sees fit."""
    cdef int last = loop.inner.arrays - 1, at, axis, varying = 0
    cdef Layout out = <Layout>places[last].layout, first = <Layout>places[0].layout
    cdef Py_ssize_t *strides = axes[count - 1].strides
    cdef bint varies, is_packed = True
    if strides[last] != out.itemsize or (out.count == 1 and (last > 1 or first.kind == b"c")):
        return False
    for at in range(last):
        varies = False
        for axis in range(count):
            varies |= axes[axis].strides[at] != 0
        if not varies and loop.inner.conversions[at].loop:
            return False
        varying += varies
        is_packed &= not varies or strides[at] == (<Layout>places[at].layout).itemsize
    if last == 1 and out.kind == first.kind == b"f":
        return strides[0] > 0
    return is_packed and varying > 0


cdef inline void invoke(
    Function *function, char **arrays, Py_ssize_t *lengths, Py_ssize_t *strides
) noexcept nogil:
    function.loop(function.context, arrays, lengths, strides, function.data)


cdef inline void run_row(Nest *nest, char **arrays, Py_ssize_t *lengths) noexcept nogil:
    if nest.converted:
        convert_and_invoke(nest, arrays, lengths[0])
    elif nest.packed:
        pack_and_multiply(nest, arrays)
    else:
        invoke(&nest.inner.function, arrays, lengths, nest.strides)


cdef void pack_and_multiply(Nest *nest, char **arrays) noexcept nogil:
    """A product of two vectors, of which those that are `packed` are copied first."""
    cdef Number buffers[2][CHUNK]
    cdef Py_ssize_t strides[9]
    cdef Py_ssize_t pair_strides[2]
    cdef char *pair[2]
    cdef int at
    memcpy(strides, nest.strides, sizeof(strides))
    for at in range(2):
        if nest.packed >> at & 1:
            pair[0], pair[1] = arrays[at], <char *>buffers[at]
            pair_strides[0], pair_strides[1] = strides[4 + at], nest.inner.sizes[at]
            ms_copy(NULL, pair, &nest.lengths[2], pair_strides, <void *>pair_strides[1])
            arrays[at], strides[4 + at] = pair[1], pair_strides[1]
    invoke(&nest.inner.function, arrays, nest.lengths, strides)


cdef void convert_and_invoke(Nest *nest, char **arrays, Py_ssize_t length) noexcept nogil:
    cdef double buffers[MOST_ARRAYS][CHUNK]
    cdef char *pieces[MOST_ARRAYS]
    cdef char *pair[2]
    cdef Py_ssize_t strides[MOST_ARRAYS]
    cdef Py_ssize_t pair_strides[2]
    cdef Py_ssize_t done = 0, count
    cdef Function conversion
    cdef int at
    while done < length:
        count = min(<Py_ssize_t>CHUNK, length - done)
        for at in range(nest.inner.arrays):
            strides[at] = nest.strides[at]
            pieces[at] = arrays[at] + done * strides[at]
            if nest.converted >> at & 1:
                pair[0], pair[1] = pieces[at], <char *>buffers[at]
                pair_strides[0], pair_strides[1] = strides[at], nest.inner.sizes[at]
                conversion = nest.inner.conversions[at]
                if not conversion.loop:
                    conversion = Function(ms_copy, NULL, <void *>nest.inner.sizes[at])
                if strides[at] or not done:  # One value that is repeated is there already.
                    invoke(&conversion, pair, &count, pair_strides)
                pieces[at], strides[at] = pair[1], pair_strides[1]
        invoke(&nest.inner.function, pieces, &count, strides)
        done += count


cdef char *descend(Nest *nest, char **arrays, int axis) noexcept nogil:
    cdef char *moved[MOST_ARRAYS]
    cdef char *wrong
    cdef Py_ssize_t index
    cdef int at
    for index in range(nest.outer[axis].length):
        for at in range(nest.inner.arrays + (nest.indexed != 0)):
            moved[at] = arrays[at] + index * nest.outer[axis].strides[at]
        wrong = visit(nest, moved, axis + 1)
        if wrong:
            return wrong
    return NULL


cdef inline char *visit(Nest *nest, char **arrays, int axis) noexcept nogil:
    """Stops at an index that is out of bounds, and returns its address. It may change `arrays`."""
    cdef Py_ssize_t row
    cdef int at
    if axis < nest.axes:
        return descend(nest, arrays, axis)
    if nest.indexed:
        row = (<Py_ssize_t *>arrays[nest.inner.arrays])[0]
        if not -nest.rows <= row < nest.rows:
            return arrays[nest.inner.arrays]
        row = (row + nest.rows if row < 0 else row) * nest.row_stride
        for at in range(nest.inner.arrays):
            if nest.indexed >> at & 1:
                arrays[at] += row
    run_row(nest, arrays, nest.lengths)
    return NULL


cdef inline char *locate(Nest *nest, int at, char **origins) noexcept nogil:
    cdef int origin = nest.origins[at]
    if origin >= 0:
        return origins[origin] + nest.offsets[at]
    return <char *>nest + nest.offsets[at] if origin == OWN else <char *>nest.offsets[at]


cdef inline char *perform(Nest *nest, char **origins) noexcept nogil:
    cdef char *arrays[MOST_ARRAYS]
    cdef int at
    for at in range(MOST_ARRAYS):
        arrays[at] = locate(nest, at, origins)
    return visit(nest, arrays, 0)


cdef int raise_pending() except -1:
    return -1 if PyErr_Occurred() else 0


cdef out_of_range(Nest *nest, char *index):
    return out_of_bounds((<Py_ssize_t *>index)[0], nest.rows, nest.indexed_axis)


cdef int run_sketch(Sketch *sketch) except -1:
    """At once, with the GIL. Its places are absolute."""
    cdef int at, errors
    cdef char *index
    cdef Nest *nest
    for at in range(sketch.count):
        nest = &sketch.nests[at]
        if nest.name:
            ms_take_errors()
        index = perform(nest, NULL)
        errors = ms_take_errors() if nest.name else 0
        raise_pending()
        if index:
            raise out_of_range(nest, index)
        if errors:
            give_errors(<bytes>nest.name, errors)
    return 0
