# Layouts, and the layouts of their plainest views.

cdef enum:
    RECENT_LAYOUTS = 2039
    SPARE_LAYOUTS = 2048  # Until there are more, none is forgotten, even if nothing uses it.

cdef extern from *:
    Py_ssize_t Py_REFCNT(PyObject *value)
    int set_field "PyObject_GenericSetAttr"(object holder, object name, object value) except -1


@cython.final
@cython.no_gc
cdef class Layout:
    @property
    def spec(self):
        made = new_instance(Spec)  # Its converters would find nothing to do, and take their time.
        set_field(made, "shape", self.shape)
        set_field(made, "dtype", self.dtype)
        set_field(made, "strides", self.strides)
        set_field(made, "weak", False)
        return made

    @property
    def arrangement(self):
        cdef Py_ssize_t axis, other, inner, extent
        cdef unsigned long long found = 0, rank
        if not self.is_inline:
            return self
        for axis in range(self.ndim):
            found = found << 2 | min(self.lengths[axis], 3)
            rank, inner, extent = 0, -1, self.itemsize
            for other in range(self.ndim if self.lengths[axis] > 1 else 0):
                if self.lengths[other] > 1 and is_inside(self, other, axis):
                    rank += 1
                    if self.steps[other] and (inner < 0 or is_inside(self, inner, other)):
                        inner, extent = other, magnitude(self.steps[other]) * self.lengths[other]
            found = found << 6 | rank << 3
            if self.lengths[axis] > 1 and self.steps[axis]:
                found |= 4 | (self.steps[axis] < 0) << 1 | (magnitude(self.steps[axis]) != extent)
        return found

    def __reduce__(self):
        return layout_of, (self.shape, self.dtype, self.strides)

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"

    cdef Layout kin(self):
        """One that stands for all with its dtype and its number of axes."""
        cdef Py_ssize_t[INLINE_AXES] ones = [1, 1, 1, 1, 1, 1, 1, 1]
        if self.known_kin is None and self.ndim <= INLINE_AXES:
            kin = layout_with(self.dtype, self.ndim, ones, ones)
            if kin is self:
                return self
            self.known_kin = kin
        return self.known_kin or self


cdef inline bint is_inside(Layout layout, Py_ssize_t axis, Py_ssize_t other) noexcept:
    """Whether it comes later in `memory_order`."""
    cdef Py_ssize_t gap = magnitude(layout.steps[other]) - magnitude(layout.steps[axis])
    return gap > 0 or (gap == 0 and axis > other)


cdef dict interned = {}
cdef object interning = threading.RLock()
cdef object acquire_interning = interning.acquire, release_interning = interning.release
cdef list in_turn = []  # The same layouts, for the sweep to go round.
cdef Py_ssize_t hand = 0  # Where it has come to.
cdef Py_ssize_t alignment = ALIGNMENT


cpdef Layout layout_of(tuple shape, dtype, tuple strides=None):
    cdef Py_ssize_t axis
    cdef list own = [0] * len(shape)
    cdef bint contiguous = True, is_empty = 0 in shape
    packed = dtype.itemsize
    for axis in reversed(range(len(shape))):
        length = shape[axis]
        own[axis] = packed
        # The stride of an axis of length 1 means nothing, and must not tell layouts apart.
        if strides is not None and not is_empty and length > 1 and strides[axis] != packed:
            own[axis], contiguous = strides[axis], False
        packed *= length or 1
    return interned_layout(shape, dtype, tuple(own), contiguous)


cdef Layout interned_layout(tuple shape, dtype, tuple strides, bint contiguous):
    key = shape, dtype, strides, type(dtype)  # `long` equals `longlong`, but its scalars don't.
    acquire_interning()
    try:
        found = interned.get(key)
        if found is None:
            made = new_layout(shape, dtype, strides, contiguous)
            found = interned.setdefault(key, made)
            if found is made:
                (<Layout>made).key = key
                in_turn.append(made)
                sweep_layouts()
        return found
    finally:
        release_interning()


cdef int sweep_layouts() except -1:
    """Look at the next few, and forget up to two that nothing else holds."""
    global hand
    cdef Py_ssize_t least = max(<Py_ssize_t>SPARE_LAYOUTS, len(in_turn) - 2)
    cdef Layout layout
    for _ in range(16):
        if len(in_turn) <= least:
            break
        hand = (hand + 1) % len(in_turn)
        layout = <Layout>in_turn[hand]
        if Py_REFCNT(<PyObject *>layout) == 3:  # The two collections, and this function.
            in_turn[hand] = in_turn[len(in_turn) - 1]
            in_turn.pop()
            del interned[layout.key]
    return 0


cdef Layout new_layout(tuple shape, dtype, tuple strides, bint contiguous):
    cdef Layout made = Layout.__new__(Layout)
    cdef Py_ssize_t axis
    itemsize = dtype.itemsize
    size, low, high = 1, 0, itemsize
    for axis in range(len(shape)):
        size *= shape[axis]
        if strides[axis] < 0:
            low += (shape[axis] - 1) * strides[axis]
        else:
            high += (shape[axis] - 1) * strides[axis]
    made.shape, made.dtype, made.strides, made.contiguous = shape, dtype, strides, contiguous
    made.ndim, made.kind = len(shape), ord(dtype.kind)
    made.itemsize, made.alignment = itemsize, dtype.alignment
    made.size, made.nbytes, made.low, made.high = size, size * itemsize, low, size and high
    made.padded = -(-(made.nbytes or 1) // alignment) * alignment
    made.row_major = True
    if not contiguous and made.ndim == 1:
        made.repeats = abs(strides[0]) < itemsize
    elif not contiguous:
        note_arrangement(made)
    made.is_inline = made.ndim <= INLINE_AXES and 0 < made.nbytes < 2**56 and high - low < 2**56
    if made.is_inline:
        made.count, made.lowest, made.highest = size, low, high
        for axis in range(made.ndim):
            made.lengths[axis], made.steps[axis] = shape[axis], strides[axis]
            if made.lengths[axis] > 1:
                made.grain = gcd(made.grain, made.steps[axis])
    return made


def patterned(pattern):
    cdef Layout made = new_layout((int(pattern.edges.max()),), np.dtype("uint8"), (1,), False)
    made.pattern, made.nbytes, made.is_inline = pattern, len(pattern), False
    return made


cdef bint lie_apart(Layout first, Layout second, Py_ssize_t distance) noexcept:
    """A quick test, for inline layouts. If it fails, they may still share no byte."""
    if first.highest <= second.lowest + distance or second.highest + distance <= first.lowest:
        return True
    cdef Py_ssize_t period = gcd(first.grain, second.grain)
    return period and first.itemsize <= distance % period <= period - second.itemsize


cdef int note_arrangement(Layout layout) except -1:
    axes = [(abs(step), size) for step, size in zip(layout.strides, layout.shape) if size > 1]
    rising, extent = sorted(axes), layout.dtype.itemsize
    layout.row_major = axes == rising[::-1]
    for step, size in rising:
        layout.repeats |= step < extent
        extent += step * (size - 1)
    return 0


cdef list recent_layouts = [None] * RECENT_LAYOUTS  # Found without making a tuple for a key.


cdef inline bint is_same_dtype(one, other) except -1:
    return one is other or (type(one) is type(other) and one == other)


cdef Layout layout_with(dtype, Py_ssize_t ndim, Py_ssize_t *lengths, Py_ssize_t *steps):
    cdef size_t place = <size_t><PyObject *>dtype >> 4
    cdef Py_ssize_t axis
    for axis in range(ndim):
        place = (place * 31 + <size_t>lengths[axis]) * 31 + <size_t>steps[axis]
    place %= <size_t>RECENT_LAYOUTS
    cdef Layout found = <Layout>recent_layouts[place]
    if found is not None and found.ndim == ndim and is_same_dtype(found.dtype, dtype):
        for axis in range(ndim):
            if found.lengths[axis] != lengths[axis]:
                break
            if found.steps[axis] != steps[axis] and lengths[axis] > 1:
                break
        else:
            return found
    found = find_layout(dtype, ndim, lengths, steps)
    if found.is_inline:
        recent_layouts[place] = found
    return found


cdef Layout find_layout(dtype, Py_ssize_t ndim, Py_ssize_t *lengths, Py_ssize_t *steps):
    """`layout_of`, for lengths that are those of an inline layout, or shorter."""
    cdef Py_ssize_t own[2 * INLINE_AXES]
    cdef Py_ssize_t axis, packed = dtype.itemsize
    cdef bint contiguous = True, is_empty = False
    for axis in range(ndim):
        is_empty |= lengths[axis] == 0
    for axis in reversed(range(ndim)):
        own[axis] = packed if is_empty or lengths[axis] == 1 else steps[axis]
        contiguous &= own[axis] == packed
        packed *= lengths[axis] or 1
    return interned_layout(as_tuple(lengths, ndim), dtype, as_tuple(own, ndim), contiguous)


cdef inline tuple as_tuple(Py_ssize_t *numbers, Py_ssize_t count):
    cdef Py_ssize_t at
    return (numbers[0],) if count == 1 else tuple([numbers[at] for at in range(count)])


cdef Layout packed_layout(dtype, Py_ssize_t ndim, Py_ssize_t *lengths):
    """In C order. The caller sees to it that its size can't overflow."""
    cdef Py_ssize_t steps[INLINE_AXES]
    cdef Py_ssize_t axis, step = dtype.itemsize
    for axis in reversed(range(ndim)):
        steps[axis] = step
        step *= lengths[axis]
    return layout_with(dtype, ndim, lengths, steps)


cdef Layout repacked(Layout layout, tuple shape):
    """A contiguous layout in another shape. None unless that is of plain ints, and fits."""
    cdef Py_ssize_t lengths[INLINE_AXES]
    cdef Py_ssize_t axis, unknown = -1, left = layout.count
    if not (layout.is_inline and layout.contiguous and len(shape) <= INLINE_AXES):
        return None
    for axis in range(len(shape)):
        if type(shape[axis]) is not int or not -1 <= shape[axis] <= left:
            return None
        lengths[axis] = shape[axis]
        if lengths[axis] == -1 and unknown < 0:
            unknown = axis
        elif lengths[axis] < 1 or left % lengths[axis]:
            return None
        else:
            left //= lengths[axis]
    if unknown >= 0:
        lengths[unknown], left = left, 1
    return packed_layout(layout.dtype, len(shape), lengths) if left == 1 else None


cdef Layout transposed(Layout layout):
    cdef Py_ssize_t lengths[INLINE_AXES]
    cdef Py_ssize_t steps[INLINE_AXES]
    cdef Py_ssize_t axis, last = layout.ndim - 1
    for axis in range(layout.ndim):
        lengths[last - axis], steps[last - axis] = layout.lengths[axis], layout.steps[axis]
    return layout_with(layout.dtype, layout.ndim, lengths, steps)


cdef object int64 = np.int64


cdef inline bint is_index(value) noexcept:
    return type(value) is int or type(value) is int64


cdef inline bint is_bound(value) noexcept:
    return value is None or is_index(value)


cdef Layout index_plainly(Layout layout, key, Py_ssize_t *moved):
    """`views.index`, for a valid key of plain ints, slices, None and `...`. Otherwise None."""
    cdef bint several = type(key) is tuple
    cdef Py_ssize_t count = len(<tuple>key) if several else 1
    cdef Py_ssize_t lengths[2 * INLINE_AXES]
    cdef Py_ssize_t steps[2 * INLINE_AXES]
    cdef Py_ssize_t ndim = 0, axis = -1, at = -1, length, start, stop, step
    cdef long long position
    cdef int overflow
    cdef bint is_empty = False, has_ellipsis = False
    if not layout.is_inline or count > INLINE_AXES:
        return None
    moved[0] = 0
    while at + 1 < count or axis + 1 < layout.ndim:
        at += 1
        if at < count:
            item = (<tuple>key)[at] if several else key
            if item is None:
                lengths[ndim], steps[ndim] = 1, 0
                ndim += 1
                continue
            if item is Ellipsis and not has_ellipsis:
                has_ellipsis, stop = True, layout.ndim
                for start in range(at + 1, count):
                    stop -= (<tuple>key)[start] is not None
                while axis + 1 < stop:
                    axis += 1
                    lengths[ndim], steps[ndim] = layout.lengths[axis], layout.steps[axis]
                    ndim += 1
                continue
        axis += 1
        if axis == layout.ndim:
            return None
        length, start, step = layout.lengths[axis], 0, 1
        if at < count:
            if is_index(item):
                position = PyLong_AsLongLongAndOverflow(item, &overflow)
                if overflow or not -length <= position < length:
                    return None
                moved[0] += layout.steps[axis] * (position + length if position < 0 else position)
                continue
            if type(item) is not slice:
                return None
            bounds = <slice>item
            if not (is_bound(bounds.start) and is_bound(bounds.stop) and is_bound(bounds.step)):
                return None
            if bounds.step is not None and not bounds.step:
                return None
            PySlice_Unpack(item, &start, &stop, &step)
            length = PySlice_AdjustIndices(length, &start, &stop, step)
            is_empty |= length == 0
        moved[0] += layout.steps[axis] * start
        lengths[ndim], steps[ndim] = length, layout.steps[axis] * step if length > 1 else 0
        ndim += 1
    if is_empty:
        moved[0] = 0
    if has_ellipsis and not ndim:  # Its result is no scalar.
        return None
    if ndim or not layout.ndim:
        return layout_with(layout.dtype, ndim, lengths, steps)
    if layout.known_element is None:
        layout.known_element = layout_with(layout.dtype, 0, lengths, steps)
    return layout.known_element
