# The claim that buffers have on their memory.

cdef enum:
    MOST_SEARCHED_RETURNS = 8
    MOST_SPARED = 6
    SLACK = 64  # A block serves a result that is smaller by one part in this many.
    LEAST_ROOM = 1 << 10  # These bound the blocks for results whose length keeps changing.
    MOST_ROOM = 256 << 10
    MOST_DYNAMIC_ROOM = 1 << 20  # A running task's visit to the pool holds up its stream.

cdef type ndarray = np.ndarray
cdef object BYTE = np.dtype("uint8")


cdef class BaseBlock:
    pass


@cython.final
cdef class Returns:
    """A stack that is linked through the leases. Under the mutex."""

    def take(self, Py_ssize_t spared_size=0):
        cdef Lease later = None
        cdef int spared = 0
        lock()
        cdef Lease lease = self.latest
        while lease is not None and spared < MOST_SPARED and 0 < lease.most <= spared_size:
            if lease.most > MOST_ROOM and lease.storage.is_idle():
                break  # A large one is spared only while a task uses it, lest it raise the peak.
            later, lease, spared = lease, lease.earlier, spared + 1
        if lease is not None:
            self.remove(lease, later)
        unlock()
        return lease

    cdef void remove(self, Lease lease, Lease later) noexcept:
        """`later` is the one above it, if there is one."""
        if later is None:
            self.latest = lease.earlier
        else:
            later.earlier = lease.earlier
        lease.earlier, lease.is_returned = None, False


@cython.trashcan(True)
cdef class Lease:
    def __init__(self, owner, Returns returns, BaseBlock block, Storage storage not None):
        self.owner, self.returns, self.block, self.storage = owner, returns, block, storage
        self.base = 0 if block is None else block.offset

    def free(self):
        if self.owner is not None:
            give_back(self)

    def __del__(self):
        if self.block is not None:
            give_back(self)

    cdef char *address(self) except? NULL:
        """Of the storage's first element. NULL unless the block has a NumPy array."""
        if self.known_address is NULL and self.block is not None:
            array = self.block.array
            if type(array) is ndarray:
                self.known_address = array_data(array)
        return self.known_address

    cdef int relabel(self, Layout layout) except -1:
        """It is to hold another layout. The array for that is made only if it is asked for."""
        self.address()
        self.storage.layout, self.block.layout, self.block.array = layout, layout, None
        return 0


cdef int give_back(Lease lease) except -1:
    """As a finalizer this runs on any thread, even inside the pool, so it changes little."""
    lease.owner = None
    if lease.returns is not None:
        lock()
        if not lease.is_returned:
            lease.is_returned = True
            lease.earlier, lease.returns.latest = lease.returns.latest, lease
        unlock()
    elif lease.storage.last_users is None:
        try:
            lease.storage.last_users = lease.storage.unfinished()
        finally:  # Ctrl-C can come only from a `ViewIndex`, which is then asked again.
            if lease.storage.last_users is None:
                lease.storage.last_users = lease.storage.unfinished()
            lease.storage.dissolve()
            lease.block = None
    return 0


cdef Lease obtain_lease(Owner owner, Layout layout, strand, site, bint may_wait):
    """For a launch's result. The arguments are as for `Pool.allocate`."""
    cdef Returns returns = None if inside() else owner.reusable
    cdef Py_ssize_t size = layout.padded if layout.is_inline and layout.kind != b"V" else 0
    cdef Py_ssize_t room, most_room = MOST_ROOM if may_wait else MOST_DYNAMIC_ROOM
    cdef bint is_varying = False
    cdef Lease lease = None
    if returns is not None:
        lease = take_fitting(returns, layout, size, may_wait, &is_varying)
    if lease is not None and (lease := renewed(lease, owner, layout, strand, site)) is not None:
        return lease
    if returns is None or not owner.pool.has_room_to_spare(layout):
        lease = owner.pool.allocate(layout, strand, site, may_wait)
        lease.least = lease.most = size
    elif is_varying and 2 * size <= most_room:
        # It gets room for the next lengths too, which are then spared the pool.
        room = max(<Py_ssize_t>LEAST_ROOM, 2 * size)
        roomy = packed_layout(BYTE, 1, &room)
        lease = owner.pool.allocate(roomy, strand, site, may_wait, most_room)
        lease.least, lease.most = 1 if room == LEAST_ROOM else room // 4, room
        lease.relabel(layout)
        owner.pool.note_roomy(lease.block)
    else:
        lease = owner.pool.allocate(layout, strand, site, may_wait, most_room)
        lease.least, lease.most = size - size // SLACK, size
    return lease


cdef Lease take_fitting(
    Returns returns, Layout layout, Py_ssize_t size, bint may_wait, bint *is_varying
):
    """A lease that was freed a moment ago, or None.

    It sets `is_varying` if it sees one of nearly this length, as when slices keep growing.
    In a chain of kernels, what was freed last is what is wanted next. Handing it on needs no lock
    of the pool's: whoever takes a lease from the returns has it alone, and the books don't change.
    """
    cdef Lease later = None
    cdef int depth = 1
    lock()
    cdef Lease freed = returns.latest
    while freed is not None:
        if fits(freed, layout, size, is_varying) and (may_wait or freed.storage.is_idle()):
            returns.remove(freed, later)
            break
        later, depth = freed, depth + 1
        freed = freed.earlier if depth <= MOST_SEARCHED_RETURNS else None
    unlock()
    return freed


cdef Lease renewed(Lease freed, Owner owner, Layout layout, strand, site):
    """A lease on the same memory. None if a task that is not on `strand` may still use that."""
    cdef BaseBlock block = freed.block
    cdef Lease lease = freed
    users = None
    # A write implies the block's earlier users. Without one, they must have ended.
    if block is not None and (freed.storage.writer is not None or have_ended(block.users)):
        users = freed.storage.renew(strand)
    if users is None:
        give_back(freed)
        return None
    if not freed.is_orphan:  # Its buffers must stay freed, and a finalizer runs only once.
        lease = Lease.__new__(Lease)
        lease.returns, lease.block, lease.storage = freed.returns, block, freed.storage
        lease.base, lease.known_address, lease.settled = freed.base, freed.known_address, True
        lease.least, lease.most, freed.block = freed.least, freed.most, None
    block.users, block.site, lease.owner, lease.is_orphan = users, site, owner, False
    if lease.storage.layout is not layout:
        lease.relabel(layout)
    return lease


cdef inline bint fits(Lease freed, Layout layout, Py_ssize_t size, bint *is_varying) noexcept:
    if not freed.settled or freed.aliases is not None:
        return False
    if freed.storage.layout is layout or 0 < size == freed.most:
        return True
    if not (size and freed.most and freed.storage.layout.ndim == layout.ndim):
        return False
    if freed.least <= size <= freed.most:
        return True
    cdef Py_ssize_t count = freed.storage.layout.count
    if 0 < 8 * magnitude(count - layout.count) <= count:
        is_varying[0] = True
    return False


cdef bint have_ended(users) except -1:
    for user in users or ():
        if not (<User?>user).done:
            return False
    return True
