# Layouts, and the layouts of their plainest views.

cdef enum:
    RECENT_LAYOUTS = 509


@cython.final
cdef class Layout:
    @property
    def spec(self):
        return Spec(self.shape, self.dtype, strides=self.strides)

    def __reduce__(self):
        return layout_of, (self.shape, self.dtype, self.strides)

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"


cdef object interned = weakref.WeakValueDictionary()
cdef object interning = threading.RLock()


@functools.lru_cache(maxsize=1024)
def layout_of(tuple shape, dtype, tuple strides=None):
    cdef Layout made = Layout.__new__(Layout)
    cdef Py_ssize_t axis
    cdef tuple own = ()
    itemsize, size = dtype.itemsize, math.prod(shape)
    packed, low, high, made.contiguous = itemsize, 0, itemsize, True
    for axis in reversed(range(len(shape))):
        length, stride = shape[axis], packed
        # The stride of an axis of length 1 means nothing, and must not tell layouts apart.
        if strides is not None and size and length > 1 and strides[axis] != packed:
            stride, made.contiguous = strides[axis], False
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
        own = (stride,) + own
        packed *= length or 1
    made.shape, made.dtype, made.strides = shape, dtype, own
    made.ndim, made.kind = len(shape), ord(dtype.kind)
    made.size, made.nbytes, made.low, made.high = size, size * itemsize, low, size and high
    made.padded = round_up(made.nbytes or 1, ALIGNMENT)
    made.row_major = True
    if not made.contiguous:
        note_arrangement(made)
    made.is_inline = made.ndim <= INLINE_AXES and size and max(packed, high - low) < 2**56
    if made.is_inline:
        for axis in range(made.ndim):
            made.lengths[axis], made.steps[axis] = shape[axis], own[axis]
    with interning:
        return interned.setdefault((shape, dtype, own), made)


cdef int note_arrangement(Layout layout) except -1:
    axes = [(abs(step), size) for step, size in zip(layout.strides, layout.shape) if size > 1]
    rising, extent = sorted(axes), layout.dtype.itemsize
    layout.row_major = axes == rising[::-1]
    for step, size in rising:
        layout.repeats |= step < extent
        extent += step * (size - 1)
    return 0


cdef list recent_layouts = [None] * RECENT_LAYOUTS  # Found without making a tuple for a key.


cdef Layout layout_with(dtype, Py_ssize_t ndim, Py_ssize_t *lengths, Py_ssize_t *steps):
    cdef size_t place = <size_t><PyObject *>dtype >> 4
    cdef Py_ssize_t axis
    for axis in range(ndim):
        place = (place * 31 + <size_t>lengths[axis]) * 31 + <size_t>steps[axis]
    place %= <size_t>RECENT_LAYOUTS
    cdef Layout found = <Layout>recent_layouts[place]
    if found is not None and found.ndim == ndim and (found.dtype is dtype or found.dtype == dtype):
        for axis in range(ndim):
            if found.lengths[axis] != lengths[axis]:
                break
            if found.steps[axis] != steps[axis] and lengths[axis] > 1:
                break
        else:
            return found
    shape = tuple([lengths[axis] for axis in range(ndim)])
    found = layout_of(shape, dtype, tuple([steps[axis] for axis in range(ndim)]))
    if found.is_inline:
        recent_layouts[place] = found
    return found


cdef inline bint is_bound(value) noexcept:
    return value is None or type(value) is int


cdef Layout index_plainly(Layout layout, key, Py_ssize_t *moved):
    """`views.index`, for a valid key of ints and slices of ints. None for any other key."""
    cdef bint several = type(key) is tuple
    cdef Py_ssize_t count = len(<tuple>key) if several else 1
    cdef Py_ssize_t lengths[INLINE_AXES]
    cdef Py_ssize_t steps[INLINE_AXES]
    cdef Py_ssize_t ndim = 0, axis, length, start, stop, step
    cdef long long position
    cdef int overflow
    cdef bint is_empty = False
    if not layout.is_inline or count > layout.ndim:
        return None
    moved[0] = 0
    for axis in range(layout.ndim):
        length, start, step = layout.lengths[axis], 0, 1
        if axis < count:
            item = (<tuple>key)[axis] if several else key
            if type(item) is int:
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
    return layout_with(layout.dtype, ndim, lengths, steps)
