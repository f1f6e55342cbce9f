# What a rank hands to its transport.


@cython.final
cdef class Channel:
    def __init__(self, key, group, members, paired=False):
        self.key, self.group, self.members, self.paired = key, group, members, paired


@cython.final
cdef class Ticket:
    def __cinit__(self, Channel channel not None, number, seat):
        self.channel, self.number, self.seat = channel, number, seat


cdef class Staging:
    def __init__(self, allocator):
        self.on_host, self.allocator, self.is_numpy = True, allocator, allocator.on_host

    cpdef read(self, array, bint private):
        values = array if self.is_numpy else self.allocator.to_host(array)
        return values.flatten() if private else values.ravel()

    cpdef room(self, array, layout, list staged):
        if self.is_numpy and array.flags.c_contiguous:
            return array.ravel()
        values = np.empty(layout.shape, layout.dtype)
        staged.append((array, values))
        return values.ravel()

    def store(self, array, values):
        self.allocator.from_host(array, values)


@cython.final
cdef class Part:
    cpdef list outputs(self, layouts):
        cdef list arrays = []
        for position, layout in enumerate(layouts):
            out = self.outs[position]
            array = out.allocate(layout, self.site) if type(out) is DynamicOutput else out
            arrays.append(self.staging.room(array, layout, self.staged))
        return arrays

    cpdef finish(self, error=None):
        if error is None:
            try:
                for array, values in self.staged:
                    self.staging.store(array, values)
                for out in self.outs:
                    if type(out) is DynamicOutput:
                        out.publish()
            except Exception as storing:
                error = storing
        self.inputs = self.outs = ()
        self.staged.clear()
        self.over = True
        self.work.part_done(self, error)
