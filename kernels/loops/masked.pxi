# The recipe of `x[mask]` and of `x[mask] = values`, where the mask covers the leading axes of `x`.

cdef enum:
    LONG_MASK = 1 << 18  # Counting a longer one is worth letting go of the GIL.


@cython.final
cdef class Masked(Recipe):
    cdef Loop loop
    cdef bint assigns

    def __init__(self, dtype, bint assigns):
        function = own_function(ms_assign if assigns else ms_select, 0)
        self.loop = new_loop(function, None, (dtype, np.dtype(bool), dtype))
        self.assigns, self.is_eager = assigns, True

    cdef Layout infer(self, tuple forms, Layout out, dtype):
        cdef tuple operands = forms[3:]  # See `Recipe.infer`.
        cdef Layout x = <Layout>operands[2 if self.assigns else 0], mask = <Layout>operands[1]
        if not covers(mask, x):
            return None
        if self.assigns:
            return out if out is x else None
        return None if out is not None else rows_of(x, mask, mask.count)

    cdef Layout measure(self, Sketch *sketch):
        cdef Layout x = <Layout>sketch.places[0].layout, mask = <Layout>sketch.places[1].layout
        cdef char *address = <char *>sketch.places[1].offset
        cdef Axis line
        cdef Py_ssize_t count
        if not find_line(x, mask, &line):
            return None
        if line.length < LONG_MASK:
            count = ms_count_true(address, line.length, line.strides[1])
        else:
            with nogil:
                count = ms_count_true(address, line.length, line.strides[1])
        return rows_of(x, mask, count)

    cdef bint lay(self, tuple operands, Sketch *sketch) except -1:
        cdef Place *places[3]  # Of `x`, the mask, and the list of rows.
        places[0] = &sketch.places[3 if self.assigns else 0]
        places[1] = &sketch.places[1]
        places[2] = &sketch.places[0 if self.assigns else 2]
        cdef Layout x = <Layout>places[0].layout, mask = <Layout>places[1].layout
        cdef Layout rows = <Layout>places[2].layout
        cdef Axis line
        if not (are_usable_and_apart(sketch, len(operands)) and find_line(x, mask, &line)):
            return False
        cdef Py_ssize_t width = x.count // mask.count, count = rows.count // width
        is_one_number = width == 1 and not rows.ndim
        if not (is_one_number or (count and rows is rows_of(x, mask, count))):
            return False
        cdef Nest *nest = begin_nest(sketch, self.loop, places, 3)
        nest.axes, nest.lengths[0] = 0, line.length
        nest.lengths[1], nest.lengths[2] = width * x.itemsize, count
        nest.strides[0], nest.strides[1] = line.strides[0], line.strides[1]
        nest.strides[2] = nest.lengths[1] if count > 1 else 0
        sketch.nanoseconds += CALL + line.length * (STRIDED_ELEMENT + nest.lengths[1] * QUICK_BYTE)
        return True


cdef bint covers(Layout mask, Layout x) noexcept:
    if not (x.is_inline and 0 < mask.ndim <= x.ndim):
        return False
    return has_lengths(mask, mask.ndim, x.lengths)


cdef Layout rows_of(Layout x, Layout mask, Py_ssize_t count):
    """The layout of that many of the rows that the mask chooses among."""
    cdef Py_ssize_t lengths[MOST_AXES]
    cdef Py_ssize_t axis
    lengths[0] = count
    for axis in range(mask.ndim, x.ndim):
        lengths[1 + axis - mask.ndim] = x.lengths[axis]
    return packed_layout(x.dtype, 1 + x.ndim - mask.ndim, lengths)


cdef bint find_line(Layout x, Layout mask, Axis *line) noexcept:
    """False unless each row is packed, and one axis walks the rows and the mask in C order."""
    cdef Axis axes[MOST_AXES]
    cdef Py_ssize_t axis, packed = x.itemsize
    if not covers(mask, x) or (x.ndim > mask.ndim and not x.row_major):
        return False
    for axis in reversed(range(mask.ndim, x.ndim)):
        if x.lengths[axis] > 1 and x.steps[axis] != packed:
            return False
        packed *= x.lengths[axis]
    for axis in range(mask.ndim):
        axes[axis].length = mask.lengths[axis]
        axes[axis].strides[0], axes[axis].strides[1] = x.steps[axis], mask.steps[axis]
    if merge_axes(axes, mask.ndim, 2) > 1:
        return False
    line[0] = axes[0]
    return True
