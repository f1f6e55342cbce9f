# A function's arguments on their way in, and its result on its way out.


@cython.final
cdef class Slot:
    """Stands for a buffer, of which it holds no lease, or else for a task's result."""

    cdef Py_ssize_t position  # Among the call's buffers.
    cdef Outcome source


@cython.final
cdef class Arguments:
    cdef readonly list reads, writes, inputs, layouts
    cdef readonly long long nbytes
    cdef readonly list written, only_read
    cdef BaseContext context
    cdef tuple names
    cdef list values
    cdef list nested  # The positions of the values with slots inside. No other is searched again.
    cdef list arrays  # Each buffer's, or its `Pending` place.
    cdef list watches
    cdef list writable  # For each array, whether it is.
    cdef list copies  # On a GPU, each buffer's values on the host.
    cdef bint has_pending
    cdef Lent lent
    cdef list given  # While `fill` runs.

    def __cinit__(self, BaseStream stream not None, tuple args not None, dict kwargs not None):
        cdef Py_ssize_t position
        cdef long long nbytes
        self.context, self.arrays, self.watches = stream.context, [], []
        self.nested, self.written, self.only_read = [], [], []
        self.reads, self.writes, self.inputs, self.layouts, self.writable = [], [], [], [], []
        self.names, self.values = tuple(kwargs) if kwargs else (), [*args, *kwargs.values()]
        for position in range(len(self.values)):
            value = self.values[position]
            nbytes = weigh(value)
            if nbytes >= 0:
                self.nbytes += nbytes
            elif role_of(value) == CONTAINER or is_task_with_outputs(value):
                self.nested.append(position)
            else:
                self.values[position] = self.capture(value)
        if self.nested:
            self.rewrite_nested(self.is_replaced, self.capture)

    def call(self, function, *first):
        args, kwargs = self.fill()
        return function(*first, *args, **kwargs)

    cpdef tuple fill(self):
        cdef list values = self.values
        cdef Py_ssize_t position, count = len(values) - len(self.names)
        self.given = self.lend()
        for position in range(len(values)):
            if is_slot(values[position]):
                values[position] = self.filled(values[position])
        if self.nested:
            self.rewrite_nested(is_slot, self.filled)
        self.values = self.given = None
        if not self.names:
            return values, {}
        return values[:count], dict(zip(self.names, values[count:]))

    cpdef close(self, result):
        lock()  # A task that is cancelled may be released meanwhile.
        cdef Lent lent = self.lent
        cdef list arrays = self.arrays, copies = self.copies
        unlock()
        if lent is None:
            return result
        self.written.clear()
        self.only_read.clear()
        allocator = self.context.allocator
        for position in range(len(arrays)):
            if not self.writable[position]:
                continue
            if copies:
                allocator.from_host(arrays[position], copies[position])
            else:
                lent.write_back(position)
        if result is None:
            return None
        kept = [
            copies[position] if copies else allocator.to_host(array)
            for position, array in enumerate(arrays)
            if lent.is_shared(position)
        ]
        return detach(result, kept) if kept else result

    cpdef void release(self) noexcept:
        """Never during `fill`, since a task can't end while its thread is there."""
        lock()
        lent, arrays, copies = self.lent, self.arrays, self.copies  # To be freed after the mutex.
        self.lent = self.arrays = self.copies = None
        unlock()
        self.reads = self.writes = self.inputs = self.values = self.given = None
        self.written.clear()
        self.only_read.clear()

    cdef rewrite_nested(self, chosen, change):
        """All in one go, so that what they share stays shared."""
        nested = rewrite(tuple([self.values[each] for each in self.nested]), chosen, change)
        for position, value in zip(self.nested, nested):
            self.values[position] = value

    def is_replaced(self, value):
        cdef Role role = role_of(value)
        if role == ARRAY:
            self.nbytes += size_of(value)
        return role == REPLACED

    cpdef capture(self, value):
        """What stands for a buffer, `ms.writes` of one, a task or an `opaque` until `fill`."""
        cdef Slot slot = Slot.__new__(Slot)
        if isinstance(value, View):
            slot.position = self.take_buffer(value, False)
        elif isinstance(value, Outcome):
            slot.source = value.outcome
            self.inputs.append(slot.source)
            if is_task_with_outputs(value):
                return rewrite(value.out, self.is_replaced, self.capture)
        elif isinstance(value, Writes):
            buffer = self.context.require(value.buffer, "ms.writes()", True)
            slot.position = self.take_buffer(buffer, True)
        else:
            return value
        return slot

    cdef Py_ssize_t take_buffer(self, View buffer, bint is_written) except -1:
        cdef Py_ssize_t position = len(self.arrays)
        if buffer.lease.owner is not self.context:
            buffer.check_use(self.context)
        if self.context.dependents.any_left():
            self.context.dependents.before_lending(buffer)
        region = buffer.get_region()
        self.reads.append(region)
        self.writable.append(is_written)
        if is_written:
            self.writes.append(region)
        if buffer.layout is None:
            self.arrays.append(buffer.pending)
            self.has_pending = True
        else:
            self.arrays.append(buffer.get_array())
            self.layouts.append(buffer.layout)
            self.nbytes += buffer.layout.nbytes
        self.watches.append(watch(buffer.lease) if self.context.allocator.shares_memory else None)
        return position

    cdef list lend(self):
        allocator = self.context.allocator
        if not self.arrays:
            return None
        if self.has_pending:
            self.arrays = [
                each.resolve().array if isinstance(each, Pending) else each for each in self.arrays
            ]
        self.lent = Lent.__new__(Lent, allocator, self.arrays, self.watches)
        cdef list arrays = self.lent.take()
        if not allocator.on_host:
            arrays = [allocator.to_host(each) for each in arrays]
        if None in self.watches:  # The function must not change the flags of what is kept here.
            self.copies = None if allocator.shares_memory else arrays
            arrays = [each.view() for each in arrays]
        for array, is_written in zip(arrays, self.writable):
            if is_written:
                self.written.append(array)
            else:
                self.only_read.append(array)
                array.setflags(False)  # By position, since a keyword is measurably slower.
        return arrays

    cpdef filled(self, slot):
        if type(slot) is not Slot:
            return slot.unwrap()
        source = (<Slot>slot).source
        return self.given[(<Slot>slot).position] if source is None else (<Outcome>source).value


cdef inline bint is_task_with_outputs(value) noexcept:
    return isinstance(value, Outcome) and (<Outcome>value).outputs is not None


cpdef bint is_slot(value) noexcept:
    return type(value) is Slot or is_subtype(type(value), Opaque)


def as_of_now(value):
    if weigh(value) >= 0:
        return value
    return rewrite(value, lambda each: role_of(each) == REPLACED, lambda each: each)
