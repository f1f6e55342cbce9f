# The uses of an allocation's views, when those are too many to look at one by one.

cdef enum:
    CROWD = 32  # Below this size a run isn't worth sweeping.


@cython.final
cdef class ManyViews:
    """The latest run of uses on one strand is only listed, and is indexed once another comes."""

    def __cinit__(self, list accesses):
        self.index, self.run, self.crowd = ViewIndex(), {}, CROWD
        self.index.add(accesses)

    cdef list conflicts(self, strand, Region region, bint writing):
        if strand is not self.strand:
            self.end_run()
        elif self.is_alone:
            return None
        return self.index.conflicts(strand, region, writing)

    cdef int note(self, User user, Region region) except -1:
        strand = strand_of(user)
        if strand is not self.strand:
            self.end_run()
            self.since, self.is_alone, self.strand = user.id, self.index.is_only_of(strand), strand
        if len(self.run) > self.crowd:
            uses = self.run_accesses()
            self.run = {each: None for last, each, _ in uses if not (<User>last).is_spent()}
            self.crowd = max(<Py_ssize_t>CROWD, 2 * len(self.run))
        self.run[region] = None
        return 0

    cdef list accesses(self):
        return self.index.accesses() + self.run_accesses()

    cdef list users_within(self, where):
        self.end_run()
        return self.index.users_within(where)

    cdef list run_accesses(self):
        cdef list found = []
        cdef Region region
        cdef User reader
        for region in self.run:
            if region.writer is not None and region.writer.id >= self.since:
                found.append((region.writer, region, True))
            reader = region.readers.get(self.strand)
            if reader is not None and reader.id >= self.since:
                found.append((reader, region, False))
        return found

    cdef int end_run(self) except -1:
        if self.run:
            self.index.add(self.run_accesses())
        self.run, self.strand = {}, None
        return 0
