# Lists of nests, which run one after another: each on the whole, or all of them on each tile.

cdef enum:
    BRIEF_NS = 20_000  # A routine that is over this soon keeps the GIL, which is slow to get back.
    LINE = 64  # Of the cache, in bytes.

cdef Py_ssize_t NEST_HEAD = sizeof(Nest) - MOST_AXES * sizeof(Axis)


@cython.final
cdef class Origins:
    def __cinit__(self, list table, list slots):
        cdef Py_ssize_t at
        self.addresses = <char **>PyMem_Malloc(len(slots) * sizeof(char *))
        if self.addresses == NULL:
            raise MemoryError
        for at in range(len(slots)):
            array = table[<Py_ssize_t>slots[at]]
            if type(array) is not ndarray:
                raise TypeError(f"A compiled loop takes NumPy's arrays, not a {type(array)}.")
            self.addresses[at] = array_data(array)

    def __dealloc__(self):
        PyMem_Free(self.addresses)


cdef inline Py_ssize_t size_of(Nest *nest) noexcept nogil:
    return NEST_HEAD + nest.axes * sizeof(Axis)


@cython.final
cdef class Routine:
    def __dealloc__(self):
        PyMem_Free(self.code)

    cdef inline Nest *nest_at(self, Py_ssize_t position) noexcept nogil:
        return <Nest *>(self.code + position)

    cdef int append(self, Sketch *sketch, owner, int watched) except -1:
        """The caller keeps the recipe alive. `watched` has the errors that are to be reported."""
        cdef Nest *nest
        cdef Py_ssize_t needed = self.end
        cdef int at
        for at in range(sketch.count):
            needed += size_of(&sketch.nests[at])
        if needed > self.room:
            code = PyMem_Realloc(self.code, needed + self.room)
            if code == NULL:
                raise MemoryError
            self.code, self.room = <char *>code, needed + self.room
        if owner is not None:
            if self.owners is None:
                self.owners = []
            if not (self.owners and self.owners[len(self.owners) - 1] is owner):
                self.owners.append(owner)
        for at in range(sketch.count):
            nest = &sketch.nests[at]
            nest.owner = -1 if owner is None else len(self.owners) - 1
            nest.watched = watched if nest.name else 0
            memcpy(self.code + self.end, nest, size_of(nest))
            self.end += size_of(nest)
        self.nanoseconds += sketch.nanoseconds
        return 0

    def parts(self):
        cdef Py_ssize_t position = 0
        cdef list starts = []
        while position < self.end:
            if self.nest_at(position).owner == len(starts):
                starts.append(position)
            position += size_of(self.nest_at(position))
        return list(zip(self.owners or (), starts, [*starts[1:], self.end]))

    cpdef run(self, Origins origins, Node node, Py_ssize_t start=0, Py_ssize_t stop=-1):
        cdef char **addresses = NULL if origins is None else origins.addresses
        cdef bint *stopped = &node.cancel_requested
        cdef void *thread = ms_this_thread()
        cdef Trouble trouble
        stop = self.end if stop < 0 else stop
        while start < stop:
            if self.nanoseconds < BRIEF_NS:
                start = advance(self.code, start, stop, addresses, stopped, thread, &trouble)
            else:
                with nogil:
                    start = advance(self.code, start, stop, addresses, stopped, thread, &trouble)
            if trouble.nest:
                complain(self, trouble.nest, trouble.errors, trouble.index)
            elif start < stop:
                raise cancelled(node)

    def cut(self, Py_ssize_t elements, Py_ssize_t scratch, bint prefetches):
        cdef Nest *nest = self.nest_at(0)
        cdef Py_ssize_t position = 0
        cdef int at
        cdef Py_ssize_t rows = nest.outer[nest.axes - 1].length if nest.axes else 1
        # No tile is a single element, on which a loop may round otherwise: the one before takes it.
        self.width, self.scratch = max(2, elements), scratch
        self.across = max(1, (nest.lengths[0] + self.width - 2) // self.width)
        self.height = max(1, self.width // nest.lengths[0])
        self.down = (rows + self.height - 1) // self.height
        self.tiles = self.across * self.down
        for at in range(nest.axes - 1):
            self.tiles *= nest.outer[at].length
        cdef set seen = set()
        while prefetches and position < self.end:
            nest = self.nest_at(position)
            for at in range(nest.inner.arrays):
                place = nest.origins[at], nest.offsets[at]
                is_packed = nest.origins[at] >= ABSOLUTE and 0 < nest.strides[at] <= 16
                if is_packed and place not in seen:
                    nest.fetched |= 1 << at
                    seen.add(place)
            position += size_of(nest)

    def run_tiles(self, Origins origins, Node node not None, Py_ssize_t start, Py_ssize_t stop):
        cdef char **addresses = NULL if origins is None else origins.addresses
        cdef bint *stopped = &node.cancel_requested
        cdef void *thread = ms_this_thread()
        cdef Py_ssize_t count = self.end // size_of(self.nest_at(0)), at
        cdef char *errors = <char *>PyMem_Malloc(count + LINE + self.scratch)
        if errors == NULL:
            raise MemoryError
        cdef char *scratch = errors + count + (-<size_t>(errors + count) & (LINE - 1))
        cdef Nest *failed = NULL
        try:
            with nogil:
                memset(errors, 0, count)
                ms_take_errors()
                while start < stop and not (failed or ms_is_set(stopped)):
                    failed = run_tile(self, start, addresses, scratch, errors, thread)
                    start += 1
            if failed:
                complain(self, failed, 0, NULL)
            return [(at, errors[at]) for at in range(count) if errors[at]]
        finally:
            PyMem_Free(errors)

    def report(self, Py_ssize_t number, int errors):
        complain(self, self.nest_at(number * size_of(self.nest_at(0))), errors, NULL)


cdef struct Trouble:
    Nest *nest  # NULL if there was none.
    int errors
    char *index


cdef Py_ssize_t advance(
    char *code,
    Py_ssize_t position,
    Py_ssize_t stop,
    char **origins,
    bint *stopped,
    void *thread,
    Trouble *trouble,
) noexcept nogil:
    """Some loops clear the floating-point errors, so each is asked for its own."""
    cdef Nest *nest
    trouble.nest = NULL
    ms_take_errors()
    while position < stop and not ms_is_set(stopped):
        nest = <Nest *>(code + position)
        position += size_of(nest)
        trouble.index = perform(nest, origins)
        trouble.errors = ms_take_errors() & nest.watched
        if trouble.errors or trouble.index or ms_has_raised(thread):
            trouble.nest = nest
            break
    return position


@cython.cdivision(True)
cdef Nest *run_tile(
    Routine routine, Py_ssize_t tile, char **origins, char *scratch, char *errors, void *thread
) noexcept nogil:
    """All its nests have the same axes. Returns the one that has raised, if any has."""
    cdef Nest *nest = <Nest *>routine.code
    cdef Py_ssize_t indices[MOST_AXES]
    cdef Py_ssize_t steps[MOST_ARRAYS]  # From one of its rows to the next.
    cdef char *arrays[MOST_ARRAYS]
    cdef Py_ssize_t rest = tile // routine.across, column = tile % routine.across
    cdef Py_ssize_t first = column * routine.width, width = routine.width, height = 1, length, line
    cdef int at, axis, last = nest.axes - 1
    cdef bint is_flat
    if column == routine.across - 1:
        width = nest.lengths[0] - first
    if last >= 0:
        rest, indices[last] = rest // routine.down, rest % routine.down * routine.height
        height = min(routine.height, nest.outer[last].length - indices[last])
    for axis in range(last - 1, -1, -1):
        rest, indices[axis] = rest // nest.outer[axis].length, rest % nest.outer[axis].length
    while <char *>nest < routine.code + routine.end:
        is_flat = True
        for at in range(nest.inner.arrays):
            steps[at] = width * nest.strides[at]
            if nest.origins[at] == SCRATCH:
                arrays[at] = scratch + nest.offsets[at]
                continue
            arrays[at] = locate(nest, at, origins) + first * nest.strides[at]
            for axis in range(nest.axes):
                arrays[at] += indices[axis] * nest.outer[axis].strides[at]
            if nest.fetched >> at & 1:  # The next tile, so that memory is busy while loops compute.
                for line in range(steps[at] // LINE):
                    ms_prefetch(arrays[at] + steps[at] + line * LINE)
            if height > 1 and steps[at] != nest.outer[last].strides[at]:
                is_flat, steps[at] = False, nest.outer[last].strides[at]
        length = width * height if is_flat else width
        for line in range(1 if is_flat else height):
            run_row(nest, arrays, &length)
            for at in range(nest.inner.arrays):
                arrays[at] += steps[at]
        errors[0] |= ms_take_errors() & nest.watched
        if ms_has_raised(thread):
            return nest
        errors += 1
        nest = <Nest *>(<char *>nest + size_of(nest))
    return NULL


cdef int complain(Routine routine, Nest *nest, int errors, char *index) except -1:
    """Warn or raise as NumPy would."""
    try:
        raise_pending()
        if index:
            raise out_of_range(nest, index)
        if nest.owner < 0:
            report_errors(<bytes>nest.name, errors)
        else:
            routine.owners[nest.owner].wrap(report_errors)(<bytes>nest.name, errors)
    except Exception as error:
        if nest.owner >= 0:
            routine.owners[nest.owner].blame(error)
        raise
    return 0


def report_errors(bytes name, int errors):
    give_errors(name, errors)
