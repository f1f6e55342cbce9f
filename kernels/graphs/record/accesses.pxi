# What a replay declares that it reads and writes of its caller's memory.
#
# Bytes that the function overwrites before it reads them are not read, so a replay heals a failure
# just where its steps would have. However many views the steps use, a replay declares only a few.

cdef enum:
    FEW_VIEWS = 6
    FEW_SCATTERED_VIEWS = 256  # So many are declared one by one, if they average `MANY_RUNS`.
    MANY_RUNS = 2048
    MANY_ELEMENTS = 256  # A larger view takes longer to mark than to look up.


@cython.final
cdef class Uses:
    """Of one base, in order, until all of it has been written."""

    cdef list views, writing, unknown
    cdef set seen
    cdef bint is_overwritten

    def __cinit__(self):
        self.views, self.writing, self.unknown, self.seen = [], [], [], set()

    cdef int add(self, View view, bint writing) except -1:
        cdef Layout layout = view.layout
        if layout is None or not layout.is_inline:
            if layout is None or (not self.is_overwritten and (layout.size or is_whole(view))):
                self.unknown.append((view, writing))
            return 0
        if self.is_overwritten:
            return 0
        if layout.count > MANY_ELEMENTS or len(self.views) <= FEW_VIEWS:
            if (view, writing) in self.seen or (view, True) in self.seen:
                return 0
            self.seen.add((view, writing))
        self.views.append(view)
        self.writing.append(writing)
        self.is_overwritten = writing and is_whole(view)
        return 0

    cdef tuple declared(self, Base base):
        cdef View view
        cdef list reads = [], writes = []
        cdef Py_ssize_t count = len(self.views)
        cdef bint are_few = count <= FEW_VIEWS, rereads = False
        if not are_few and count <= FEW_SCATTERED_VIEWS:
            are_few = sum([runs_of(view.layout) for view in self.views]) > MANY_RUNS * count
        for view, writing in zip(self.views, self.writing) if are_few else ():
            rereads |= not writing and any([view.overlaps(each) for each in writes])
            (writes if writing else reads).append(view)
        if not are_few:
            reads, writes = self.marked(base, True)
        elif rereads:
            reads, _ = self.marked(base, False)
        for view, writing in dict.fromkeys(self.unknown):
            (writes if writing else reads).append(view)
        return or_root(base, reads), or_root(base, writes)

    cdef tuple marked(self, Base base, bint with_writes):
        """By a bit for each of the largest units that all the views are made of."""
        cdef View view = self.views[0]
        cdef Py_ssize_t low = view.offset, high = low, unit = 0, words, at
        for view in self.views:
            low = min(low, view.offset + view.layout.lowest)
            high = max(high, view.offset + view.layout.highest)
            unit = gcd(gcd(unit, view.layout.itemsize), gcd(view.layout.grain, view.offset))
        words = (high - low) // unit // 64 + 1
        cdef uint64_t *bits = <uint64_t *>PyMem_Calloc(2 * words, sizeof(uint64_t))
        if bits == NULL:
            raise MemoryError
        cdef Marking marking = Marking(bits, bits + words, False, unit)
        try:
            for at in range(len(self.views)):
                view, marking.writing = <View>self.views[at], self.writing[at]
                mark(&marking, view.layout, 0, (view.offset - low) // unit)
            reads = views_for(base, bits, words, low, unit)
            return reads, views_for(base, bits + words, words, low, unit) if with_writes else None
        finally:
            PyMem_Free(bits)


cdef Py_ssize_t runs_of(Layout layout) noexcept:
    """About how many stretches of bytes it has."""
    cdef Py_ssize_t axis
    for axis in range(layout.ndim):
        if layout.lengths[axis] > 1 and magnitude(layout.steps[axis]) == layout.itemsize:
            return layout.count // layout.lengths[axis]
    return layout.count


cdef struct Marking:
    uint64_t *read
    uint64_t *written
    bint writing
    Py_ssize_t unit


@cython.cdivision(True)
cdef void mark(Marking *marking, Layout layout, Py_ssize_t axis, Py_ssize_t start) noexcept:
    cdef Py_ssize_t width = layout.itemsize // marking.unit, length, step, index
    if axis == layout.ndim:
        mark_run(marking, start, start + width)
        return
    step = layout.steps[axis] // marking.unit
    length = layout.lengths[axis] if step else 1
    if axis + 1 < layout.ndim:
        for index in range(length):
            mark(marking, layout, axis + 1, start + index * step)
    elif magnitude(step) == width:
        start += min(0, (length - 1) * step)
        mark_run(marking, start, start + length * width)
    else:
        for index in range(length):
            mark_run(marking, start + index * step, start + index * step + width)


cdef inline void mark_run(Marking *marking, size_t start, size_t stop) noexcept:
    cdef size_t word, last = (stop - 1) >> 6
    cdef uint64_t every = ~<uint64_t>0, mask = every << (start & 63)
    for word in range(start >> 6, last + 1):
        if word == last:
            mask &= every >> (63 - ((stop - 1) & 63))
        if marking.writing:
            marking.written[word] |= mask
        else:
            marking.read[word] |= mask & ~marking.written[word]
        mask = every


cdef list views_for(Base base, uint64_t *bits, Py_ssize_t words, Py_ssize_t low, Py_ssize_t unit):
    """One view of just those bytes, unless there are none."""
    cdef Py_ssize_t count = find_edges(bits, words, NULL)
    if not count:
        return []
    edges = np.empty(count, np.int64)
    find_edges(bits, words, <int64_t *>array_data(edges))
    first = int(edges[0])
    edges -= first
    edges *= unit
    layout = patterned(ByteSet(edges)) if count > 2 else layout_of((int(edges[1]),), np.dtype("u1"))
    return [view_of(base, layout, low + first * unit)]


cdef Py_ssize_t find_edges(uint64_t *bits, Py_ssize_t words, int64_t *edges) noexcept:
    """Count the places where the bits change, and list them unless `edges` is NULL."""
    cdef uint64_t changes, before = 0
    cdef Py_ssize_t count = 0, word, bit
    for word in range(words):
        changes, before, bit = bits[word] ^ (bits[word] << 1 | before), bits[word] >> 63, 0
        while changes:
            if changes & 1 and edges:
                edges[count] = word * 64 + bit
            count += changes & 1
            changes, bit = changes >> 1, bit + 1
    return count


def declared(list steps):
    cdef dict uses = {}
    cdef GraphStep step
    cdef View view
    cdef list reads = [], writes = []
    cdef int writing
    for step in steps:
        for writing in range(2):
            for view in step.own_writes() if writing else step.own_reads():
                if view.base.external:
                    own = uses.get(view.base)
                    if own is None:
                        own = uses[view.base] = Uses()
                    (<Uses>own).add(view, writing)
    for base, own in uses.items():
        read, written = (<Uses>own).declared(base)
        reads += read
        writes += written
    return reads, writes


cdef list or_root(Base base, list views):
    return [base.root] if any([is_whole(view) for view in views]) else views
