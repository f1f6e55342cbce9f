# Arrays over a buffer's memory that the program's code has been given, and may have kept.

cdef object CLOSED = object()


class Alias(weakref.ref):
    """Dead once no array over the memory is left of one call."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


@cython.final
cdef class Aliases:
    """A worker's `add` and the pool's `remain` each enter the same set before they look at it, so
    one of them is sure to see the other."""

    cdef set members

    def __cinit__(self):
        self.members = set()

    cdef add(self, base):
        """None if the pool may have promised the memory to another buffer already."""
        alias = Alias(base, (<object>self.members).discard)
        self.members.add(alias)
        return None if CLOSED in self.members else alias

    def exist(self):
        return bool(self.members - {CLOSED})

    def remain(self):
        self.members.add(CLOSED)
        return len(self.members) > 1


cpdef watch(Lease lease):
    if lease.aliases is None and (lease.block is None or lease.block.segment is not None):
        lease.aliases = Aliases.__new__(Aliases)
    return lease.aliases


@cython.final
cdef class Lent:
    def __cinit__(self, allocator, arrays, watches):
        cdef Py_ssize_t position
        self.allocator, self.originals, self.arrays = allocator, arrays, list(arrays)
        self.aliases, self.copies = [None] * len(arrays), {}
        for position in range(len(watches)):
            watched = watches[position]
            if watched is not None and position not in self.copies:
                self.arrays[position], base = allocator.alias(arrays[position])
                self.aliases[position] = (<Aliases?>watched).add(base)
                if self.aliases[position] is None:
                    self.copy([at for at, each in enumerate(watches) if each is watched])

    cpdef list take(self):
        arrays, self.arrays = self.arrays, None
        return arrays

    cpdef write_back(self, position):
        if position in self.copies:
            self.allocator.copy(self.originals[position], self.copies[position])

    cpdef bint is_shared(self, position) except -1:
        alias = self.aliases[position]
        return position not in self.copies and (alias is None or alias() is not None)

    cdef copy(self, list positions):
        copies = self.allocator.replicate([self.originals[at] for at in positions])
        for position, copy in zip(positions, copies):
            self.copies[position] = copy
            self.arrays[position] = self.allocator.alias(copy)[0]


@cython.final
cdef class Lending:
    cdef object call, allocator, watches, written

    def __cinit__(self, call, allocator, watches, written=()):
        self.call, self.allocator, self.watches, self.written = call, allocator, watches, written

    def __call__(self, *arrays, out):
        cdef tuple outs = () if out is None else out if type(out) is tuple else (out,)
        cdef Py_ssize_t count = len(arrays)
        cdef Lent lent = Lent.__new__(Lent, self.allocator, arrays + outs, self.watches)
        cdef list given = lent.take()
        if outs:
            out = tuple(given[count:]) if type(out) is tuple else given[count]
        result = self.call(*given[:count], out=out)
        for position in self.written:
            lent.write_back(position)
        for position in range(count, len(given)):
            lent.write_back(position)
        return result
