# Who last touched which bytes.

cdef enum:
    FIRST_SWEEP = 32  # A region with fewer readers isn't searched for those that are spent.
    FEW_VIEWS = 16
    MOST_KNOWN_VIEWS = 2048


cdef class Strand:
    cpdef attached(self, key):
        return None if self.attachments is None else self.attachments.get(key)

    def attach(self, key, value):
        cdef dict empty = {}
        lock()
        if self.attachments is None:
            self.attachments = empty
        unlock()
        self.attachments[key] = value


cdef class User(Strand):
    def __init__(self, long long id, strand):
        self.id, self.shared_strand = id, strand

    @property
    def strand(self):
        return strand_of(self)

    @property
    def spent(self):
        return self.is_spent()

    cdef bint is_spent(self) except -1:
        return self.done


cdef class Region:
    def footprint(self):
        return EVERYTHING

    cpdef list own_accesses(self):
        cdef list found = [] if self.writer is None else [(self.writer, self, True)]
        for reader in self.readers.values():
            found.append((reader, self, False))
        return found

    def accesses(self):
        cdef list found = self.allocation().own_accesses()
        if self.views is not None:
            found += [each for each in self.views.accesses() if each[1].overlaps(self)]
        return found

    cdef bint has_conflicts(self, strand, bint writing) except -1:
        if self.writer is not None and strand_of(self.writer) is not strand:
            return True
        return writing and len(self.readers) > 0 and len(self.readers) > (strand in self.readers)

    cdef list add_conflicts(self, strand, bint writing, list found):
        """Returns `found`, which is None for as long as it would be empty."""
        if not self.has_conflicts(strand, writing):
            return found
        if found is None:
            found = []
        if self.writer is not None and strand_of(self.writer) is not strand:
            found.append(self.writer)
        if writing:
            found += [reader for theirs, reader in self.readers.items() if theirs is not strand]
        return found

    cdef void forget(self) noexcept:
        self.writer = None
        if self.readers:
            self.readers.clear()


@cython.final
cdef class Storage(Region):
    def __init__(self, Layout layout):
        self.layout, self.readers, self.marks = layout, {}, []

    @property
    def nbytes(self):
        return None if self.layout is None else self.layout.nbytes

    def bytes(self):
        # An output with no bytes must still be able to carry its producer's failure.
        if self.layout is None or not self.layout.size:
            return ByteSet.everything()
        return ByteSet.of(self.layout, 0)

    def allocation(self):
        return self

    cpdef Region region(self, Layout layout, Py_ssize_t offset):
        cdef ViewHistory views = self.views
        if views is None:
            views = ViewHistory.__new__(ViewHistory)
            views.storage, views.known, views.few = self, {}, []
            self.views = views
        for each in views.few:  # That is quicker than making a key.
            if (<Subregion>each).layout is layout and (<Subregion>each).offset == offset:
                return <Subregion>each
        key = layout, offset
        cdef Subregion region = <Subregion>views.known.get(key)
        if region is None:
            if len(views.known) >= MOST_KNOWN_VIEWS:
                views.known.clear()
            region = Subregion.__new__(Subregion)
            region.readers, region.marks, region.views = {}, self.marks, views
            region.layout, region.offset = layout, offset
            views.known[key] = region
        return region

    def wait_for(self, User user):
        self.writer = user

    def hold(self, User user):
        if self.holds is None:
            self.holds = deque()
        # Each call looks at two, in turn, which clears out the ended ones as fast as they come.
        for _ in range(min(2, len(self.holds))):
            if self.holds[0].done:
                self.holds.popleft()
            else:
                self.holds.rotate(-1)
        self.holds.append(user)

    cpdef list unfinished(self, where=None):
        cdef list users = [] if self.writer is None else [self.writer]
        if self.readers:
            users += self.readers.values()
        if self.holds is not None:
            users += self.holds
        if self.views is not None and self.views.many is not None and where is not None:
            users += self.views.many.users_within(where)
        elif self.views is not None:
            for user, region, _ in self.views.accesses():
                if where is None or region.footprint().meets(where):
                    users.append(user)
        return [user for user in users if not (<User>user).done]

    cpdef dissolve(self):
        cdef ViewHistory views = self.views
        if views is not None:
            self.views, views.many, views.few = None, None, []
            views.known.clear()

    cdef bint is_idle(self) noexcept:
        for reader in self.readers.values():
            if not (<User>reader).done:
                return False
        return self.writer is None or self.writer.done

    cdef renew(self, strand):
        """Forget its users, so as to serve a new allocation on `strand`. Returns the last of them.

        Returns None, having done nothing, if one on another strand may still use it.
        """
        cdef User last = None if self.writer is None or self.writer.done else self.writer
        if self.views is not None or self.marks or self.holds is not None or self.shared:
            return None
        if last is not None and strand_of(last) is not strand:
            return None
        for theirs, reader in self.readers.items():
            if not (<User>reader).done:
                if theirs is not strand:
                    return None
                last = <User>reader
        self.forget()
        return () if last is None else (last,)


@cython.final
cdef class Subregion(Region):
    def bytes(self):
        return ByteSet.of(self.layout, self.offset)

    def allocation(self):
        return self.views.storage

    def footprint(self):
        if self.known_footprint is None:
            self.known_footprint = Footprint.of(self.layout, self.offset)
        return self.known_footprint

    cpdef bint overlaps(self, Region other) except -1:
        if type(other) is not Subregion:
            return bool(self.layout.size)
        cdef Subregion view = <Subregion>other
        return overlap(self.layout, view.layout, view.offset - self.offset)


@cython.final
cdef class ViewHistory:
    """The uses of one allocation's views, since all of it was last written.

    While the views are few, an access looks at each. Beyond that, it asks `ManyViews`.
    """

    cdef list add_conflicts(self, strand, Region region, bint writing, list found):
        cdef list others = None
        cdef Subregion other
        if type(region) is Subregion:
            if not (<Subregion>region).layout.size:
                return found
            self.take_up(<Subregion>region)
        if self.many is not None:
            found = self.storage.add_conflicts(strand, writing, found)
            others = self.many.conflicts(strand, region, writing)
            return (found or []) + others if others else found
        for other in self.few:
            if other.has_conflicts(strand, writing) and other.overlaps(region):
                others = (others or []) + [other]
        if others is None:
            return self.storage.add_conflicts(strand, writing, found)
        for each in in_waiting_order(self, region, others):
            found = (<Region>each).add_conflicts(strand, writing, found)
        return found

    cdef int take_up(self, Subregion region) except -1:
        if self.many is not None:
            return 0
        for each in self.few:
            if each is region:
                return 0
        region.forget()  # Any users that it has are from before the last write of everything.
        if len(self.few) < FEW_VIEWS:
            self.few.append(region)
        else:
            self.many, self.few = ManyViews(self.accesses()), []
        return 0

    cdef list accesses(self):
        if self.many is not None:
            return self.many.accesses()
        return [access for region in self.few for access in (<Region>region).own_accesses()]


cdef list in_waiting_order(ViewHistory views, Region region, list others):
    """The region itself, the older views by width and place, the whole, and the newer views.

    A task waits for its conflicts from the last back, so a schedule depends on this order.
    """
    cdef Py_ssize_t age = views.few.index(region) if type(region) is Subregion else -1
    widths = [(each.layout.high - each.layout.low).bit_length() for each in views.few]
    places = {views.storage: (2, 0, 0), region: (0, 0, 0)}
    for position, each in enumerate(views.few):
        if position < age:
            places[each] = 1, widths.index(widths[position]), each.offset + each.layout.low
        elif position > age:
            places[each] = 3, position, 0
    return sorted([views.storage, *others], key=places.__getitem__)


cdef inline list add_conflicts(Region region, strand, bint writing, list found):
    if region.views is None:
        return region.add_conflicts(strand, writing, found)
    return region.views.add_conflicts(strand, region, writing, found)


cpdef list conflicts(strand, tuple reads, tuple writes):
    cdef list found = None
    for region in reads:
        found = add_conflicts(<Region?>region, strand, False, found)
    for region in writes:
        found = add_conflicts(<Region?>region, strand, True, found)
    return found


cdef int make_room(Region region, User user) except -1:
    cdef Py_ssize_t readers = len(region.readers)
    if type(region) is Subregion:
        region.views.take_up(<Subregion>region)
        if region.views.many is not None:
            region.views.many.note(user, region)
    if readers > FIRST_SWEEP and readers > region.sweep_at:
        region.readers = {
            strand: each for strand, each in region.readers.items() if not (<User>each).is_spent()
        }
        region.sweep_at = 2 * len(region.readers)
    return 0


cpdef int record(User user, tuple reads, tuple writes) except -1:
    cdef Region region
    # These two loops may run Python code, which Ctrl-C can cut short, so they change no user.
    for region in reads:
        make_room(region, user)
    for region in writes:
        make_room(region, user)

    written = writes[0] if writes else None
    for region in reads:
        if region is not written:  # The write implies the read.
            region.readers[strand_of(user)] = user
    for region in writes:
        if region.views is not None and type(region) is Storage:
            region.views.many = None  # A write of everything implies all that came before it.
            for view in region.views.few:
                (<Region>view).forget()
        region.forget()
        region.writer = user
    return 0
