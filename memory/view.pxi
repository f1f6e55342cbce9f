# What a buffer is made of, and its commonest views and operators.

cdef enum:
    # An element keeps all of its source's memory allocated, so only the latest few stay views.
    MOST_ELEMENTS = 8

cdef extern from *:
    """
    static inline PyObject *ms_referent(PyObject *reference) {
    #if PY_VERSION_HEX < 0x030D0000
        return Py_NewRef(PyWeakref_GET_OBJECT(reference));
    #else
        PyObject *found;
        return PyWeakref_GetRef(reference, &found) ? found : Py_NewRef(Py_None);
    #endif
    }

    #ifdef Py_GIL_DISABLED /* Other threads change the count in two places, so it can't be read. */
    #define ms_has_one_holder(value) 0
    #else
    #define ms_has_one_holder(value) (Py_REFCNT(value) == 1)
    #endif
    """
    object referent "ms_referent"(object reference)
    bint has_one_holder "ms_has_one_holder"(PyObject *value)

cdef object ELEMENT = ELEMENT_IS_READ_ONLY


cdef class View:
    def __init__(self, Lease lease not None, Layout layout, Py_ssize_t offset=0):
        put_in(self, lease, layout, offset)

    def __dealloc__(self):
        # Its finalizer would return the lease too, but it could then never serve another result.
        if self.lease is not None and has_one_holder(<PyObject *>self.lease):
            if self.lease.owner is not None and self.lease.settled:
                self.lease.is_orphan = True
                give_back(self.lease)

    @property
    def region(self):
        return self.get_region()

    @property
    def array(self):
        return self.get_array()

    def at(self, Layout layout not None, Py_ssize_t offset):
        self.get_owner()
        return self.view_at(layout, offset)

    cpdef place(self):
        cdef Pending pending = self.pending
        if pending is not None:
            return pending
        cdef Owner owner = self.lease.owner
        if owner is None or self.lease.block is None:
            return Placed(self.layout, self.offset, self.known_array)
        cdef Placed made = placed_in(self.lease, owner.allocator, self.layout, self.offset)
        # A GPU's array is made on this thread, and is the same as the buffer's other tasks get.
        made.known_array = self.known_array if made.address else self.get_array()
        return made

    def settle(self, Layout layout not None, Py_ssize_t offset, array):
        self.offset, self.known_array, self.known_region = offset, array, None
        self.scalar = self.scalar and not layout.ndim
        self.was_pending = self.pending  # Another thread may be in the middle of reading that.
        self.layout, self.pending = layout, None

    def __getitem__(self, key):
        cdef Py_ssize_t moved
        cdef Layout chosen = None
        if self.layout is not None and not self.scalar:
            chosen = index_plainly(self.layout, key, &moved)
        if chosen is None:
            if has_axes(key):
                return GETITEM.native(self.get_owner()).apply((self, key), None)
            return self.select(key)
        cdef Owner owner = self.get_owner()
        owner.check_caller()
        cdef View view = self.view_at(chosen, self.offset + moved)
        if not chosen.ndim:
            view.scalar, view.read_only = True, ELEMENT
            # The host may write wrapped memory, which has no `returns`, with no word to the device.
            if self.lease.returns is None or not owner.dependents.add(view):
                owner.add_element(view)
        return view

    def __setitem__(self, key, values):
        cdef Py_ssize_t moved
        cdef Layout chosen = None
        cdef View given
        if self.layout is not None:
            if self.layout.kind in b"iu" and isinstance(values, float):
                values = int(values)  # As in NumPy, so that NaN and what is too large raise.
            chosen = index_plainly(self.layout, key, &moved)
        if chosen is None:
            if has_axes(key):
                ASSIGN.native(self.get_owner()).apply((self, key, values), None)
            else:
                self.assign(key, values)
            return
        cdef Owner owner = self.get_owner()
        owner.check_caller()
        moved += self.offset
        # `x[i:j] += y` has changed the view in place by the time that Python assigns it back.
        if isinstance(values, View):
            given = <View>values
            if given.lease is self.lease and given.layout is chosen and given.offset == moved:
                return
        COPYTO.native(owner).assign(self.view_at(chosen, moved), values)

    @property
    def T(self):
        if self.layout is None or self.scalar or not self.layout.is_inline:
            return self.transpose()
        self.get_owner().check_caller()
        return self.view_at(transposed(self.layout), self.offset)

    def reshaped_plainly(self, shape):
        if self.layout is None or self.scalar or type(shape) is not tuple:
            return None
        cdef Layout layout = repacked(self.layout, shape)
        if layout is None:
            return None
        self.get_owner().check_caller()
        return self.view_at(layout, self.offset)

    def __array_ufunc__(self, ufunc, method, /, *inputs, **keywords):
        cdef Owner owner = self.get_owner()
        op = None if keywords or method != "__call__" else op_for(owner, ufunc, inputs, keywords)
        if op is None:
            return ARRAY_UFUNC.find(owner)(ufunc, method, inputs, keywords)
        return (<Operator>op).apply(inputs, None)

    def __array_function__(self, function, types, args, keywords):
        cdef Owner owner = self.get_owner()
        cdef Operator op = op_for(owner, function, args, keywords)
        if op is None:
            return ARRAY_FUNCTION.find(owner)(self, function, types, args, keywords)
        return op(*args, **keywords) if keywords else op.apply(args, None)

    cdef Owner get_owner(self):
        cdef Owner owner = self.lease.owner
        return <Owner?>self.owner() if owner is None else owner

    cdef View view_at(self, Layout layout, Py_ssize_t offset):
        cdef View view = new_view(type(self), self.lease, layout, offset)
        view.read_only = self.read_only
        return view

    cpdef Region region_of(self, Layout layout, Py_ssize_t offset):
        cdef Storage storage = self.lease.storage
        cdef Layout whole = storage.layout
        if layout is whole or (layout.nbytes == whole.nbytes and not layout.repeats):
            return storage
        return storage.region(layout, offset)

    cdef Region get_region(self):
        if self.known_region is None:
            if self.layout is None or self.lease.block is None:
                return self.lease.storage
            self.known_region = View.region_of(self, self.layout, self.offset)
        return self.known_region

    cdef get_array(self):
        if self.known_array is not None:
            return self.known_array
        owner, block = self.lease.owner, self.lease.block
        if self.layout is None or owner is None or block is None:
            return None
        cdef Region region = self.get_region()
        cdef bint is_all = block.layout is self.layout and not self.offset
        array = block.array if is_all else region.array
        if array is None:
            array = owner.allocator.array(block.segment, self.lease.base + self.offset, self.layout)
            if is_all:
                block.array = array
            elif type(region) is Subregion:
                region.array = array
        self.known_array = array
        return array


cdef inline bint has_axes(key) except -1:
    """Whether it is a buffer that is sure to have some, so that to index by it makes a copy."""
    if not isinstance(key, View):
        return False
    return (<View>key).layout.ndim > 0 if (<View>key).layout else bool(key.outline().ndim)


cdef int put_in(View view, Lease lease, Layout layout, Py_ssize_t offset) except -1:
    view.lease, view.layout, view.offset = lease, layout, offset
    view.known_region = view.known_array = None
    if lease.buffers is not None:
        lease.buffers.append(PyWeakref_NewRef(view, None))
    return 0


cdef View new_view(kind, Lease lease, Layout layout, Py_ssize_t offset):
    cdef View view = <View>new_instance(kind)
    put_in(view, lease, layout, offset)
    return view


cdef class Dependents:
    def __cinit__(self):
        self.elements = []

    @property
    def any(self):
        return self.any_left()

    def keep_as_view(self, View element not None):
        return self.add(element)

    cdef bint add(self, View element) except -1:
        cdef Py_ssize_t at
        for at in range(len(self.elements)):
            if referent(self.elements[at]) is None:
                self.elements[at] = PyWeakref_NewRef(element, None)
                return True
        if len(self.elements) >= MOST_ELEMENTS:
            return False
        self.elements.append(PyWeakref_NewRef(element, None))
        return True

    cdef bint any_left(self) except -1:
        for reference in self.elements:
            if referent(reference) is not None:
                return True
        return self.has_others

    cdef bint may_lie_in(self, View target) except -1:
        """False if a write of the view needs nothing done for any of them."""
        cdef View element
        for reference in self.elements:
            element = <View>referent(reference)
            if element is not None and element.lease.storage is target.lease.storage:
                if not (target.layout.is_inline and element.layout.is_inline):
                    return True
                if not lie_apart(target.layout, element.layout, element.offset - target.offset):
                    return True
        return self.has_others

    cdef bint may_lie_in_any(self, tuple regions) except -1:
        cdef View element
        if not regions:
            return False
        for reference in self.elements:
            element = <View>referent(reference)
            if element is not None:
                for region in regions:
                    if (<Region>region).marks is element.lease.storage.marks:
                        return True
        return self.has_others


cdef class Owner:
    @property
    def ops(self):
        return self.get_ops()

    def check_thread(self):
        self.check_caller()

    cdef get_ops(self):
        if self.loaded_ops is None:
            self.loaded_ops = self.load_ops()
        return self.loaded_ops

    cdef int check_caller(self) except -1:
        raise NotImplementedError
