# The kinds of op that come to loops. A recipe holds no length, so it serves arrays of any size.

cdef Py_ssize_t MOST_ELEMENTS = 2**48
cdef double PRODUCT_CALL = 70, QUICK_PRODUCT = 1.0 / 16, VECTOR_PRODUCT = 1.0 / 4


cdef class Recipe:
    cdef Layout infer(self, tuple forms, Layout out, dtype):
        """The layout of the result, given the operands' from the fourth of `forms` on.

        None if the op itself has to look at them, as it must at any that it would refuse.
        """
        return None

    cdef Layout measure(self, Sketch *sketch):
        """For a bounded op: the layout of the result, found by reading the operands, or None."""
        return None

    cdef bint lay(self, tuple operands, Sketch *sketch) except -1:
        """Add its nests. False if only a call of NumPy is sure to do what NumPy does."""
        return False


cdef inline bint has_lengths(Layout layout, Py_ssize_t ndim, Py_ssize_t *lengths) noexcept:
    cdef Py_ssize_t axis
    for axis in range(ndim if layout.ndim == ndim else 0):
        if layout.lengths[axis] != lengths[axis]:
            return False
    return layout.is_inline and layout.ndim == ndim


cdef Layout packed_result(Layout out, dtype, Py_ssize_t ndim, Py_ssize_t *lengths):
    cdef double size = 1
    cdef Py_ssize_t axis
    if out is not None:
        return out if out.contiguous and has_lengths(out, ndim, lengths) else None
    for axis in range(ndim):
        size *= lengths[axis]
    return packed_layout(dtype, ndim, lengths) if size < MOST_ELEMENTS else None


@cython.final
cdef class Elementwise(Recipe):
    cdef Loop loop
    cdef tuple constants

    def __init__(self, Loop loop, *constants):
        self.loop, self.constants = loop, constants
        self.is_eager = True

    cdef Layout infer(self, tuple forms, Layout out, dtype):
        cdef Py_ssize_t reverse[MOST_AXES]
        cdef Py_ssize_t lengths[MOST_AXES]
        cdef Py_ssize_t ndim = 0, at, axis, length
        cdef Layout layout = None
        if out is not None and not out.is_inline:
            return None
        for at in range(3, len(forms)):
            if type(forms[at]) is not Layout:
                continue
            layout = <Layout>forms[at]
            if not layout.is_inline or (out is None and not layout.row_major):
                return None
            for axis in range(layout.ndim):
                length = layout.lengths[layout.ndim - 1 - axis]
                if axis >= ndim or reverse[axis] == 1:
                    reverse[axis] = length
                elif length != 1 and length != reverse[axis]:
                    return None
            ndim = max(ndim, layout.ndim)
        if out is not None:
            for axis in range(ndim if ndim <= out.ndim else 0):
                if reverse[axis] != 1 and reverse[axis] != out.lengths[out.ndim - 1 - axis]:
                    return None
            return out if ndim <= out.ndim else None
        for axis in range(ndim):
            lengths[axis] = reverse[ndim - 1 - axis]
        return packed_result(None, dtype, ndim, lengths)

    cdef bint lay(self, tuple operands, Sketch *sketch) except -1:
        cdef Place constants[2]
        cdef Place *places[MOST_ARRAYS]
        cdef Py_ssize_t given = len(operands), at
        if self.loop is None:
            return False
        for at in range(self.loop.inner.arrays - 1):
            places[at] = &sketch.places[at] if at < given else &constants[at - given]
            if at >= given or places[at].layout == NULL:
                value = operands[at] if at < given else self.constants[at - given]
                if not place_number(places[at], value, <Layout>self.loop.forms[at]):
                    return False
        places[self.loop.inner.arrays - 1] = &sketch.places[given]
        return lay_elementwise(sketch, self.loop, places)


@cython.final
cdef class Reduction(Recipe):
    cdef Loop loop, copy, divide
    cdef unsigned int axes
    cdef bint keepdims
    cdef object start

    def __init__(self, Loop loop, Loop copy, axes, bint keepdims, start, Loop divide=None):
        self.loop, self.copy, self.divide, self.start = loop, copy, divide, start
        self.axes, self.keepdims = sum([1 << axis for axis in axes if axis < MOST_AXES]), keepdims
        self.is_eager = True

    cdef Layout infer(self, tuple forms, Layout out, dtype):
        cdef Layout x = <Layout>forms[3]
        cdef Py_ssize_t lengths[MOST_AXES]
        cdef Py_ssize_t ndim = 0, axis
        if not (x.is_inline and x.row_major) or x.lowest:
            return None
        for axis in range(x.ndim):
            if self.keepdims or not self.axes >> axis & 1:
                lengths[ndim] = 1 if self.axes >> axis & 1 else x.lengths[axis]
                ndim += 1
        return packed_result(out, dtype, ndim, lengths)

    cdef bint lay(self, tuple operands, Sketch *sketch) except -1:
        """Fold `x` into `start`, or else into its first values, in NumPy's order."""
        cdef Place x = sketch.places[0], number
        cdef Place *out = &sketch.places[1]
        cdef Layout layout = <Layout>x.layout, result = <Layout>out.layout
        cdef Axis axes[MOST_AXES]
        cdef int count = 0, kept = 0, axis, folded = -1
        cdef Py_ssize_t step, latest = 0
        if self.loop is None or not (is_usable(&x) and is_usable(out) and is_clear_of(&x, out, 0)):
            return False
        for axis in range(layout.ndim):
            step = 0 if self.axes >> axis & 1 else result.steps[kept]
            kept += self.keepdims or not self.axes >> axis & 1
            axes[axis].length, axes[axis].strides[1] = layout.lengths[axis], layout.steps[axis]
            axes[axis].strides[0] = axes[axis].strides[2] = step
        count = merge_axes(axes, layout.ndim, 3)
        sort_axes(axes, count, 1)
        count = merge_axes(axes, count, 3)
        for axis in range(count):
            step = axes[axis].strides[0]
            if axes[axis].strides[1] <= 0 or step < 0 or (step > latest > 0):
                return False
            if not step and folded >= 0:
                return False
            folded, latest = (folded, step) if step else (axis, latest)
        if folded < 0:
            return False

        cdef Place *places[3]
        if self.start is None:
            if not self.lay_first_values(sketch, axes, count, folded):
                return False
            x.offset += axes[folded].strides[1]
            axes[folded].length -= 1
        else:
            places[0], places[1] = &number, out
            place_number(&number, self.start, <Layout>self.copy.forms[0])
            if not lay_elementwise(sketch, self.copy, places):
                return False
        places[0], places[1], places[2] = out, &x, out
        if not end_nest(sketch, begin_nest(sketch, self.loop, places, 3), self.loop, axes, count):
            return False
        if self.divide is None:
            return True
        # The op divides in double precision, which rounds alike while the count is exact in single.
        step, places[1] = layout.count // result.count, &number
        if step > 2**24 or not place_number(&number, step, <Layout>self.divide.forms[1]):
            return False
        return lay_elementwise(sketch, self.divide, places)

    cdef bint lay_first_values(self, Sketch *sketch, Axis *axes, int count, int folded) noexcept:
        cdef Place *places[2]
        cdef Axis kept[MOST_AXES]
        cdef int axis
        places[0], places[1] = &sketch.places[0], &sketch.places[1]
        for axis in range(count):
            kept[axis].length = 1 if axis == folded else axes[axis].length
            kept[axis].strides[0] = axes[axis].strides[1]
            kept[axis].strides[1] = axes[axis].strides[0]
        count = merge_axes(kept, count, 2) or 1
        return end_nest(sketch, begin_nest(sketch, self.copy, places, 2), self.copy, kept, count)


@cython.final
cdef class Product(Recipe):
    cdef Loop loop
    cdef double most
    cdef bint is_dot

    def __init__(self, Loop loop, double most, bint is_dot=False):
        self.loop, self.most, self.is_dot = loop, most, is_dot
        self.is_eager = True

    cdef Layout infer(self, tuple forms, Layout out, dtype):
        cdef Layout a = <Layout>forms[3], b = <Layout>forms[4]
        cdef Py_ssize_t lengths[2]
        cdef Py_ssize_t ndim = 0
        if not (a.is_inline and b.is_inline and 1 <= a.ndim <= 2 and 1 <= b.ndim <= 2):
            return None
        if a.lengths[a.ndim - 1] != b.lengths[0] or multiplications(a, b) >= self.most:
            return None
        if a.ndim == 2:
            lengths[0], ndim = a.lengths[0], 1
        if b.ndim == 2:
            lengths[ndim] = b.lengths[1]
            ndim += 1
        return packed_result(out, dtype, ndim, lengths)

    cdef bint lay(self, tuple operands, Sketch *sketch) except -1:
        cdef Place *places[3]
        cdef Axis batches[MOST_AXES]
        cdef int at, axis
        if not are_usable_and_apart(sketch, 2):
            return False
        for at in range(3):
            places[at] = &sketch.places[at]
        cdef Layout a = <Layout>places[0].layout, b = <Layout>places[1].layout
        cdef Layout out = <Layout>places[2].layout
        if self.loop is None or multiplications(a, b) >= self.most:
            return False
        cdef int packed = 0
        if self.is_dot:
            # `dot` multiplies single elements as scalars, and copies a vector that runs backwards.
            if a.ndim == b.ndim == 1 and 1 < a.count <= CHUNK:
                packed = (a.steps[0] <= 0) | (b.steps[0] <= 0) << 1
            elif a.ndim + b.ndim > 3 or not (is_for_blas(a) and is_for_blas(b)):
                return False

        # A vector is a matrix with an axis of length 1, and NumPy gives such an axis no stride.
        cdef int has_rows = a.ndim > 1, has_columns = b.ndim > 1, core = has_rows + has_columns
        cdef int count = out.ndim - core
        for axis in range(count):
            at = count - 1 - axis
            batches[axis].length = out.lengths[axis]
            batches[axis].strides[0] = stride_along(a, at + 2)
            batches[axis].strides[1] = stride_along(b, at + 2)
            batches[axis].strides[2] = stride_along(out, at + core)
        count = merge_axes(batches, count, 3)
        cdef Nest *nest = begin_nest(sketch, self.loop, places, 3)
        nest.axes, nest.lengths[0] = max(0, count - 1), batches[count - 1].length if count else 1
        for axis in range(count - 1):
            nest.outer[axis] = batches[axis]
        for at in range(3):
            nest.strides[at] = batches[count - 1].strides[at] if count else 0
        nest.lengths[1] = a.lengths[a.ndim - 2] if has_rows else 1
        nest.lengths[2] = a.lengths[a.ndim - 1]
        nest.lengths[3] = b.lengths[b.ndim - 1] if has_columns else 1
        nest.strides[3], nest.strides[4] = stride_along(a, 1), stride_along(a, 0)
        nest.strides[5] = stride_along(b, has_columns)
        nest.strides[6] = stride_along(b, 0) if has_columns else 0
        nest.strides[7] = stride_along(out, has_columns) if has_rows else 0
        nest.strides[8] = stride_along(out, 0) if has_columns else 0
        nest.packed = packed
        cdef double each = VECTOR_PRODUCT if core < 2 else QUICK_PRODUCT
        sketch.nanoseconds += out.count // (nest.lengths[1] * nest.lengths[3]) * (
            PRODUCT_CALL + multiplications(a, b) * (each if self.loop.is_quick else 1)
        )
        return True


cdef bint are_usable_and_apart(Sketch *sketch, int output) noexcept:
    """Of the first two operands, which are arrays, and the output."""
    cdef Place *out = &sketch.places[output]
    cdef int at
    for at in range(2):
        if not (is_usable(&sketch.places[at]) and is_usable(out)):
            return False
        if not is_clear_of(&sketch.places[at], out, False):
            return False
    return True


cdef bint is_for_blas(Layout layout) noexcept:
    """Whether `dot` passes it on as it is."""
    if layout.lengths[0] == 1 or layout.lengths[layout.ndim - 1] == 1:
        return False
    if layout.ndim == 1:
        return layout.steps[0] > 0
    is_by_column = layout.steps[1] == layout.lengths[0] * layout.itemsize
    return layout.contiguous or (layout.steps[0] == layout.itemsize and is_by_column)


cdef inline double multiplications(Layout a, Layout b) noexcept:
    """For each pair of matrices."""
    cdef double count = a.lengths[a.ndim - 1]
    if a.ndim > 1:
        count *= a.lengths[a.ndim - 2]
    return count * b.lengths[b.ndim - 1] if b.ndim > 1 else count


@cython.final
cdef class Indexed(Recipe):
    cdef Loop loop
    cdef int axis, table, picked

    def __init__(self, Loop loop, int axis, int table, int picked):
        self.loop, self.axis, self.table, self.picked = loop, axis, table, picked
        self.is_eager = True

    cdef Layout infer(self, tuple forms, Layout out, dtype):
        if self.table:
            return None
        cdef Layout table = <Layout>forms[3], ids = <Layout>forms[4]
        cdef Py_ssize_t lengths[MOST_AXES]
        cdef Py_ssize_t axis, ndim = table.ndim - 1 + ids.ndim
        if not (table.is_inline and ids.is_inline and ndim <= MOST_AXES):
            return None
        for axis in range(table.ndim):
            if axis != self.axis:
                lengths[axis if axis < self.axis else axis - 1 + ids.ndim] = table.lengths[axis]
        for axis in range(ids.ndim):
            lengths[self.axis + axis] = ids.lengths[axis]
        return packed_result(out, dtype, ndim, lengths)

    cdef bint lay(self, tuple operands, Sketch *sketch) except -1:
        cdef Place *ids = &sketch.places[1]
        cdef Place *table = &sketch.places[self.table]
        cdef Place *other = &sketch.places[0 if self.table else 2]
        cdef Place *places[MOST_ARRAYS]
        cdef int arrays = self.loop.inner.arrays, at, axis
        if not are_usable_and_apart(sketch, self.table or 2):
            return False
        for at in range(arrays):
            places[at] = table if self.picked >> at & 1 else other
        places[arrays] = ids

        # The axes of `take(table, ids, axis)`: the table's before, the indices', the table's after.
        cdef Layout rows = <Layout>table.layout, numbers = <Layout>ids.layout
        cdef int inner = self.axis + numbers.ndim, ndim = rows.ndim - 1 + numbers.ndim, own
        cdef Axis axes[2 * MOST_AXES]
        if ndim >= MOST_AXES or (<Layout>other.layout).ndim > ndim:
            return False
        cdef bint is_picking
        for axis in range(ndim):
            is_picking = self.axis <= axis < inner
            if is_picking:
                own = axis - self.axis
            else:
                own = axis if axis < self.axis else axis + 1 - numbers.ndim
            axes[axis].length = numbers.lengths[own] if is_picking else rows.lengths[own]
            axes[axis].strides[arrays] = numbers.steps[own] if is_picking else 0
            for at in range(arrays):
                if places[at] is other:
                    axes[axis].strides[at] = stride_along(<Layout>other.layout, ndim - 1 - axis)
                else:
                    axes[axis].strides[at] = 0 if is_picking else rows.steps[own]
        cdef int after = merge_axes(axes + inner, ndim - inner, arrays + 1)
        cdef int count = merge_axes(axes, inner, arrays + 1)
        if not after:
            after, axes[inner].length = 1, 1
            for at in range(arrays):
                axes[inner].strides[at] = self.loop.inner.sizes[at]
        for axis in range(after):
            axes[count + axis] = axes[inner + axis]
        cdef Nest *nest = begin_nest(sketch, self.loop, places, arrays + 1)
        nest.indexed = self.picked
        nest.rows, nest.row_stride = rows.lengths[self.axis], rows.steps[self.axis]
        nest.indexed_axis = self.axis
        return end_nest(sketch, nest, self.loop, axes, count + after)
