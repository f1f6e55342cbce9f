# Plans that have been fitted to their operands, and finding them again.

cdef enum:
    RECENT_PLANS = 509
    MOST_DYNAMIC_CALLS = 1024
    BRIEF_BYTES = 1 << 20  # An op on no more takes a GPU as long as its launch takes the host.
    FEW_ELEMENTS = 1024  # An op on no more takes a few microseconds: less than queueing it would.

CHEAP_ELEMENTS = FEW_ELEMENTS

cdef object BRIEF = Placement.BRIEF, DEVICE = Placement.DEVICE, WORKER = Placement.WORKER


cpdef placement_of(bint cheap, bint built_in, bint native, double nbytes):
    if cheap:
        return SPOT
    if not native:
        return WORKER
    return BRIEF if built_in and nbytes <= <double>BRIEF_BYTES else DEVICE


cpdef bint takes_out_by_position(function) except -1:
    if type(function) is np.ufunc:  # These two take a third positional argument for a slip.
        return function is not np.maximum and function is not np.minimum
    return getattr(function, "takes_out_by_position", False) is True


@cython.final
cdef class Binding:
    def __init__(
        self, name, call, layouts, outputs, scratch, cleans, several, *, built_in, alone,
        backed_off, on_host, gates, check, recipe, family, by_block, threads, weight
    ):
        self.name, self.call, self.check, self.recipe, self.gates = name, call, check, recipe, gates
        self.outputs, self.scratch, self.cleans, self.several = outputs, scratch, cleans, several
        self.built_in, self.alone, self.backed_off = built_in, alone, backed_off
        self.on_host, self.by_block, self.threads, self.weight = on_host, by_block, threads, weight
        self.simple = len(outputs) == 1 and not (several or scratch or cleans)
        self.family = family if self.simple else None
        self.by_position = self.simple and takes_out_by_position(call)
        self.has_eager_recipe = self.simple and recipe is not None and self.recipe.is_eager
        self.weigh(layouts[: len(layouts) - len(outputs)], 0)
        note = "backed off to the CPU" if backed_off else ""
        self.known_label = Label(name, "kernel", layouts, sum([e.nbytes for e in layouts]), note)

    @property
    def label(self):
        if self.known_label is None:
            layouts = [form for form in self.key[3:] if type(form) is Layout]
            self.known_label = Label(self.name, "kernel", [*layouts, *self.outputs], self.nbytes)
        return self.known_label

    cdef int weigh(self, forms, Py_ssize_t first) except -1:
        """Decide where it runs, by its outputs and by the operands from `first` on."""
        cdef double nbytes = 0, size = 0, largest = 0
        cdef Py_ssize_t at, count = len(forms)
        for at in range(first, count + len(self.outputs)):
            form = forms[at] if at < count else self.outputs[at - count]
            if type(form) is Layout:
                size = (<Layout>form).count if (<Layout>form).is_inline else (<Layout>form).size
                nbytes, largest = nbytes + size * (<Layout>form).itemsize, max(largest, size)
        self.nbytes = <long long>min(nbytes, 2.0**62)
        self.is_shared = (
            self.threads > 1 and size > 1 and nbytes * self.weight >= <double>tiles.SHARED_BYTES
        )
        # A shared launch may outlast its `run`, and a cheap one is over when that returns.
        is_small = largest <= <double>FEW_ELEMENTS and not self.is_shared
        cheap = self.built_in and self.alone and is_small
        self.placement = placement_of(cheap, self.built_in, not self.backed_off, nbytes)
        return 0

    cdef Binding fitted(self, tuple key):
        """For other lengths. None if those have to be planned."""
        cdef Layout out = None
        if self.has_eager_recipe:  # It knows the commonest cases, and is ten times as quick.
            out = self.recipe.infer(key, key[1], (<Layout>self.outputs[0]).dtype)
        if out is None and (out := self.family.output(key[3:], key[1])) is None:
            return None
        cdef Binding made = Binding.__new__(Binding)
        made.name, made.call, made.check = self.name, self.call, self.check
        made.outputs, made.scratch, made.cleans, made.gates = (out,), (), (), ()
        made.alone = made.on_host = made.simple = True
        made.built_in, made.has_eager_recipe = self.built_in, self.has_eager_recipe
        made.family = self.family
        made.by_block, made.threads, made.weight = self.by_block, self.threads, self.weight
        made.recipe, made.by_position, made.key = self.recipe, self.by_position, key
        made.weigh(key, 3)
        # A recording may keep one for each step. None of these holds anything of the program's.
        PyObject_GC_UnTrack(<void *>made)
        PyObject_GC_UnTrack(<void *>made.outputs)
        PyObject_GC_UnTrack(<void *>key)
        return made


cdef class PlanIndex:
    def __cinit__(self):
        self.by_key, self.by_family, self.recent = {}, {}, [None] * RECENT_PLANS
        self.dynamic_calls = {}

    @property
    def families(self):
        return len(self.by_family)

    cpdef stamp(self, Binding binding, bint is_hit):
        lock()
        self.ticks += 1
        self.hits += is_hit
        binding.last_use = self.ticks
        unlock()

    def discard(self, Binding binding not None):
        if self.by_key.get(binding.key) is binding:
            self.by_key.pop(binding.key, None)
        if self.recent[binding.place] is binding:
            self.recent[binding.place] = None

    def found_family(self, Binding binding not None):
        if binding.family is None or self.by_key.get(binding.key) is not binding:
            return
        family, like = family_of(binding.key), None
        if family is not None:
            like = binding.fitted(binding.key)
        if like is not None and like.outputs == binding.outputs:
            self.by_family[family] = like

    def remember(self, BaseDynamicCall call not None, tuple operands not None, bint has_out):
        key = outline_key(call.kernel, operands, has_out, call.options)
        if len(self.dynamic_calls) >= MOST_DYNAMIC_CALLS:
            self.dynamic_calls.clear()
        if key is not None:
            self.dynamic_calls[key] = call

    def forget_families(self):
        self.by_family.clear()
        self.dynamic_calls.clear()
        for place in range(RECENT_PLANS):
            self.recent[place] = None

    cpdef Binding fit(self, key):
        family = family_of(key) if self.by_family and key is not None else None
        like = None if family is None else self.by_family.get(family)
        return None if like is None else (<Binding>like).fitted(key)

    cdef Binding look_up(self, Launcher kernel, tuple operands, Layout out, options):
        """The binding of a call that is like one that has been checked, if it is `simple`."""
        cdef size_t place = <size_t><PyObject *>kernel.token + 3 * <size_t><PyObject *>out
        for operand in operands:
            form = form_of(operand)
            place = place * 31 + <size_t><PyObject *>form
        place = (place >> 4) % <size_t>RECENT_PLANS
        cdef Binding binding = <Binding>self.recent[place]
        if binding is None or not is_key(<tuple>binding.key, kernel, operands, out, options):
            key = key_of(kernel, operands, out, options)
            binding = self.by_key.get(key)
            if binding is None:
                binding = PlanIndex.fit(self, key)
                if binding is None:
                    return None
                self.recent[place] = binding
            elif not binding.simple:
                return None
            else:
                binding.place, self.recent[place] = place, binding
                if self.by_key.get(key) is not binding:  # Another thread has just discarded it.
                    self.recent[place] = None
        PlanIndex.stamp(self, binding, True)
        return binding


cdef inline form_of(operand):
    if is_view(operand):
        return (<View>operand).layout
    return (<Placed>operand).layout if type(operand) is Placed else type(operand)


cdef inline void put(tuple items, Py_ssize_t at, value) noexcept:
    Py_INCREF(value)
    PyTuple_SET_ITEM(items, at, value)


cdef tuple key_of(Launcher kernel, tuple operands, Layout out, options):
    """See `Signature.key` for its form."""
    cdef tuple key = PyTuple_New(3 + len(operands))
    cdef Py_ssize_t at
    put(key, 0, kernel.token)
    put(key, 1, out)
    put(key, 2, options)
    for at in range(len(operands)):
        put(key, 3 + at, form_of(operands[at]))
    return key


cdef tuple family_of(tuple key):
    """The key without its lengths and strides. None unless the launch has one plain output."""
    if key[1] is not None and type(key[1]) is not Layout:
        return None
    cdef tuple family = PyTuple_New(len(key))
    cdef Py_ssize_t at
    for at in range(len(key)):
        item = key[at]
        put(family, at, (<Layout>item).kin() if type(item) is Layout else item)
    return family


cdef bint is_key(tuple key, Launcher kernel, tuple operands, Layout out, options) except -1:
    cdef Py_ssize_t at
    if len(key) != 3 + len(operands) or key[0] is not kernel.token or key[1] is not out:
        return False
    for at in range(len(operands)):
        if key[3 + at] is not form_of(operands[at]):
            return False
    return key[2] is options or key[2] == options
