# Where a buffer's elements are, in a form that a task can hold without keeping them allocated.


@cython.final
@cython.no_gc
cdef class Placed:
    def __init__(self, Layout layout not None, Py_ssize_t offset, array):
        self.layout, self.offset, self.known_array = layout, offset, array
        self.address = array_data(array) if type(array) is ndarray else NULL

    @property
    def array(self):
        return self.get_array()

    def resolve(self):
        return self

    cdef get_array(self):
        if self.known_array is None and self.allocator is not None:
            self.known_array = self.allocator.array(self.segment, self.start, self.layout)
        return self.known_array

    cdef Placed moved(self, Layout layout, Py_ssize_t distance):
        """Another view of the same memory. Only for one that `placed_in` has made."""
        cdef Placed made = Placed.__new__(Placed)
        made.layout, made.allocator, made.segment = layout, self.allocator, self.segment
        made.offset, made.start = self.offset + distance, self.start + distance
        made.address = self.address + distance if self.address else NULL
        return made


cdef Placed placed_in(Lease lease, allocator, Layout layout, Py_ssize_t offset):
    cdef Placed made = Placed.__new__(Placed)
    made.layout, made.allocator, made.segment = layout, allocator, lease.block.segment
    made.offset, made.start = offset, lease.base + offset
    # A simulation of shapes alone has no segments, and so nothing would keep an address valid.
    if made.segment is not None and lease.address():
        made.address = lease.known_address + offset
    return made


@cython.final
@cython.trashcan(True)
cdef class Pending:
    def __init__(self, outline, Placed place=None):
        self.outline = outline
        if place is not None:
            self.found = place.moved(place.layout, 0)
            self.found.offset = 0

    @property
    def is_published(self):
        cdef Pending root = self.root or self
        return root.get_found() is not None

    def view(self, step, outline):
        cdef Pending made = Pending.__new__(Pending)
        made.outline, made.root, made.parent, made.step = outline, self.root or self, self, step
        return made

    def steps(self):
        cdef list found = []
        cdef Pending link = self
        while link.parent is not None:
            found.append((link.step, link.outline))
            link = link.parent
        return found[::-1]

    cpdef Placed resolve(self):
        cdef Placed place = self.get_found()
        if place is not None:
            return place
        cdef list chain = []
        cdef Pending link = self
        while (place := link.get_found()) is None:
            assert link.parent is not None, "The shape has yet to be published."
            chain.append(link)
            link = link.parent
        for link in reversed(chain):
            layout, distance = link.step(place.layout)
            place = link.note(place.moved(layout, distance))
        return place

    cdef Placed get_found(self):
        lock()
        cdef Placed place = self.found
        unlock()
        return place

    cdef Placed note(self, Placed place):
        """Returns the place that it was first given, since two threads may each have found one."""
        lock()
        if self.found is None:
            self.found = place
        cdef Placed first = self.found
        unlock()
        return first


@cython.final
cdef class DynamicOutput:
    def __cinit__(self, Owner owner not None, outline):
        self.owner, self.pending = owner, Pending.__new__(Pending)
        self.pending.outline = outline
        self.lease = Lease.__new__(Lease)
        self.lease.owner, self.lease.returns = owner, <Returns?>owner.pool.returns
        self.lease.storage = Storage(None)

    def allocate(self, Layout layout not None, site):
        return self.reserve(layout, site).get_array()

    cdef Placed reserve(self, Layout layout, site):
        cdef Lease own = self.lease, spare = obtain_lease(self.owner, layout, None, site, False)
        self.place = placed_in(spare, self.owner.allocator, layout, 0)
        if spare.block.layout is layout:
            self.place.known_array = spare.block.array
        own.storage.layout, own.base, own.known_address = layout, spare.base, spare.known_address
        own.least, own.most = spare.least, spare.most
        lock()
        own.block, spare.block = spare.block, None
        unlock()
        if own.owner is None:
            give_back(own)  # It was freed when there was nothing to return.
        return self.place

    cpdef publish(self, Layout smaller=None):
        if smaller is not None:
            self.lease.least = self.lease.most = 0
            self.owner.pool.shrink(self.lease, smaller)
            self.place = self.place.moved(smaller, 0)
        self.pending.note(self.place)
        self.lease.settled = True
