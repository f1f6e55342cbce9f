# Steps, and the views of memory that they read and write.

cdef dict NO_SETTINGS = {}


@cython.final
cdef class Base:
    cdef public str kind
    cdef readonly bint external
    cdef readonly Layout layout
    cdef public object buffer, anchor
    cdef public int alignment
    cdef public tuple aliases
    cdef readonly Py_ssize_t first, last, writers, uses, stream
    cdef readonly bint has_records, ends_unread, is_overwritten
    cdef readonly Base home
    cdef readonly Py_ssize_t shift
    cdef Py_ssize_t written_at
    cdef int origin  # Its position in a replay's `Origins`, plus one. Zero until it has one.
    cdef object mark  # Of the pass that has last met it.

    def __init__(self, str kind, Layout layout, buffer=None, int alignment=64):
        self.kind, self.layout, self.buffer, self.alignment = kind, layout, buffer, alignment
        self.external, self.aliases = kind in ("argument", "captured"), ()

    @staticmethod
    def scratch():
        cdef Base base = Base("temporary", None)
        base.origin = SCRATCH + 1
        return base

    @property
    def root(self):
        return view_of(self, self.layout, 0)


cdef Base new_temporary(Layout layout):
    cdef Base base = Base.__new__(Base)
    base.kind, base.layout, base.alignment, base.aliases = "temporary", layout, 64, ()
    PyObject_GC_UnTrack(<void *>base)  # It is in no cycle, and there may be a million.
    return base


@cython.final
@cython.no_gc
cdef class View:
    cdef readonly Base base
    cdef readonly Layout layout
    cdef readonly Py_ssize_t offset
    cdef readonly object chain

    def __init__(self, Base base not None, Layout layout, Py_ssize_t offset=0, chain=None):
        self.base, self.layout, self.offset, self.chain = base, layout, offset, chain

    def __eq__(self, other):
        return type(other) is View and is_same(self, <View>other)

    def __hash__(self):
        return hash_of(self) >> 1

    cpdef bint overlaps(self, View other) except -1:
        if self.base is not other.base:
            return other.base in self.base.aliases
        if self.layout is None or other.layout is None:
            return True
        cdef Py_ssize_t distance = other.offset - self.offset
        if self.layout.is_inline and other.layout.is_inline:
            if not (distance or self.layout.lowest or other.layout.lowest):
                return True
            if lie_apart(self.layout, other.layout, distance):
                return False
        return overlap(self.layout, other.layout, distance)


cdef inline View view_of(Base base, Layout layout, Py_ssize_t offset):
    cdef View view = View.__new__(View)
    view.base, view.layout, view.offset = base, layout, offset
    return view


cdef inline bint is_same(View one, View other) noexcept:
    is_placed_alike = one.layout is other.layout and one.offset == other.offset
    return one.base is other.base and is_placed_alike and one.chain is other.chain


cdef inline size_t hash_of(View view) noexcept:
    cdef size_t mixed = <size_t><PyObject *>view.base * 31 + <size_t><PyObject *>view.layout
    return (mixed >> 4) * 1000003 + <size_t>view.offset


cdef inline bint is_root(View view) noexcept:
    return view.layout is view.base.layout and not view.offset and view.chain is None


cdef bint is_whole(View view) except -1:
    cdef Layout own = view.layout, all_of_it = view.base.layout
    if own is None or all_of_it is None or own.repeats:
        return False
    return own is all_of_it or own.nbytes == all_of_it.nbytes


cdef class GraphStep:
    cdef object own_label
    cdef readonly long long nbytes
    cdef public object site, lane
    cdef public Py_ssize_t stream
    cdef public tuple operands, outs, written, gates, shares
    cdef public bint adds, effects, waits
    cdef public dict settings

    def __init__(
        self, *, label, site, stream, operands=(), outs=(), effects=False, waits=False, gates=(),
        settings=NO_SETTINGS
    ):
        self.label, self.site, self.stream, self.settings = label, site, stream, settings
        self.operands, self.outs, self.written, self.shares = tuple(operands), tuple(outs), (), ()
        self.effects, self.waits, self.gates = effects, waits, gates

    @property
    def label(self):
        return (<KernelStep>self).binding.label if self.own_label is None else self.own_label

    @label.setter
    def label(self, label not None):
        self.own_label, self.nbytes = label, min(label.nbytes, 2**62)

    @property
    def late(self):
        for out in self.outs:
            if (<View>out).layout is None:
                return True
        return False

    @property
    def reads(self):
        return self.own_reads()

    @property
    def writes(self):
        return self.own_writes()

    @property
    def lent(self):
        return []

    @property
    def sources(self):
        return [(<View>view).base for view in self.own_reads()]

    @property
    def targets(self):
        return [(<View>view).base for view in self.own_writes()]

    @property
    def replaced(self):
        cdef View view
        writes = self.own_writes()
        return [view.base for view in writes if not view.base.external and is_whole(view)]

    def conflicts(self, GraphStep other not None, bint unless_same=False):
        cdef View written, view
        cdef GraphStep one, another
        for one, another in ((self, other), (other, self)):
            views = another.own_reads() + another.own_writes()
            for written in one.own_writes():
                for view in views:
                    if not (unless_same and is_same(written, view)) and written.overlaps(view):
                        return True
        return False

    def wrap(self, function):
        return under(self.settings, function) if self.settings else function

    def blame(self, error):
        note = f"in {self.label.name!r} of a graph, recorded at {quote(self.site)}"
        if note not in getattr(error, "__notes__", ()):
            add_note(error, note)

    cdef list own_reads(self):
        cdef list found = [each for each in self.operands if type(each) is View]
        for out in self.outs:
            # A view of unknown shape stands for its whole buffer, which writing it must not heal.
            if self.adds or (<View>out).layout is None:
                found.append(out)
        return found

    cdef list own_writes(self):
        cdef list found = [self.operands[place] for place in self.written]
        found += self.outs
        return found


@cython.final
cdef class KernelStep(GraphStep):
    cdef readonly object kernel
    cdef readonly Binding binding
    cdef public object attributes
    cdef public tuple scratch, cleans

    @property
    def lent(self):
        return [] if self.kernel.pure else self.own_reads() + self.own_writes()

    cdef list own_writes(self):
        cdef list found = GraphStep.own_writes(self)
        found += self.scratch
        return found
