"""Launching a kernel. `core.pyi` says what each name does.

Every launch of known shapes is made by `start`. A call that is new, or unusual, is first checked
and planned by `Kernel._request`. One that has been made before finds its plan in the cache instead.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM

from millstream.base.native cimport caller, enter, inside, leave, lock, raise_held, unlock
from millstream.kernels.loops.machine cimport Direct
from millstream.memory.core cimport Layout, Lease, Operator, View, new_view, reuse, watch
from millstream.streams.core cimport BaseContext, BaseStream, new_task, set_running
from millstream.streams.engine.core cimport SUCCEEDED, Node, Outcome

from millstream.base.errors import UsageError
from millstream.kernels.signature import SCALARS as SCALAR_TYPES
from millstream.kernels.signature import attributes_key
from millstream.memory.buffer import Buffer as PublicBuffer
from millstream.memory.core import Lending
from millstream.streams import ambient
from millstream.streams.engine.work import Kind, Placement
from millstream.streams.task import Task as PublicTask

cdef extern from *:
    void PyObject_GC_UnTrack(void *value)

cdef object KERNEL = Kind.KERNEL, SPOT = Placement.SPOT
cdef frozenset SCALARS = SCALAR_TYPES
cdef object Buffer = PublicBuffer, Task = PublicTask

cdef enum:
    RECENT_PLANS = 61


cdef class BaseBinding:
    cdef public object label, call, placement, check, by_block, spread, key
    cdef public tuple outputs, scratch, cleans, gates, needs
    cdef public bint several, simple, by_position
    cdef public long long label_bytes, last_use
    cdef Py_ssize_t place  # Among its cache's recent ones.


cdef class PlanIndex:
    cdef readonly dict by_key
    cdef readonly long long hits
    cdef long long ticks
    cdef list recent  # Found without making a key.

    def __cinit__(self):
        self.by_key, self.recent = {}, [None] * RECENT_PLANS

    cpdef stamp(self, BaseBinding binding, bint is_hit):
        lock()
        self.ticks += 1
        self.hits += is_hit
        binding.last_use = self.ticks
        unlock()

    def discard(self, BaseBinding binding not None):
        if self.by_key.get(binding.key) is binding:
            self.by_key.pop(binding.key, None)
        if self.recent[binding.place] is binding:
            self.recent[binding.place] = None

    cdef BaseBinding look_up(self, Launcher kernel, tuple operands, Layout out, options):
        """The binding of a call that has been checked before, if it is `simple`."""
        cdef size_t place = <size_t><PyObject *>kernel.token + 3 * <size_t><PyObject *>out
        for operand in operands:
            form = form_of(operand)
            place = place * 31 + <size_t><PyObject *>form
        place = (place >> 4) % <size_t>RECENT_PLANS
        cdef BaseBinding binding = <BaseBinding>self.recent[place]
        if binding is None or not is_key(<tuple>binding.key, kernel, operands, out, options):
            key = (kernel.token, out, options, *[form_of(operand) for operand in operands])
            binding = self.by_key.get(key)
            if binding is None:
                return self.fit(key) if kernel.elementwise else None
            if not binding.simple:
                return None
            binding.place, self.recent[place] = place, binding
            if self.by_key.get(key) is not binding:  # Another thread has just discarded it.
                self.recent[place] = None
        PlanIndex.stamp(self, binding, True)
        return binding


cdef inline form_of(operand):
    return (<View>operand).layout if type(operand) is Buffer else type(operand)


cdef bint is_key(tuple key, Launcher kernel, tuple operands, Layout out, options) except -1:
    """See `Signature.key` for its form."""
    cdef Py_ssize_t at
    if len(key) != 3 + len(operands) or key[0] is not kernel.token or key[1] is not out:
        return False
    for at in range(len(operands)):
        if key[3 + at] is not form_of(operands[at]):
            return False
    return key[2] is options or key[2] == options


cdef class Launcher(Operator):
    cdef public object token, arguments
    cdef public Py_ssize_t arity
    cdef public bint plain, pure, elementwise, scalars
    cdef tuple assigning  # The dtype that `assign` last had, and the options for it.

    def __call__(self, /, *args, out=None, stream=None, **attributes):
        """Submit the kernel, and return its output."""
        return self.launch(args, out, stream, attributes, caller(), None, None)

    def submit_to(self, stream, tuple args, dict kwargs, site, PlanIndex plans=None):
        if "stream" in kwargs:
            raise UsageError("stream.submit() already names the stream. Leave stream= out.")
        return self.launch(args, kwargs.pop("out", None), stream, kwargs, site, plans, new_task())

    cdef apply(self, tuple operands, out):
        return self.launch(operands, out, None, None, caller(), None, None)

    cdef assign(self, View target, values):
        """`copyto(target, values, casting="unsafe")`, which this must be."""
        cdef tuple assigning = self.assigning
        dtype = target.layout.dtype
        if assigning is None or assigning[0] is not dtype:
            assigning = dtype, options_of({"casting": "unsafe", "dtype": dtype})
            self.assigning = assigning
        if relaunch(self, (values,), target, None, assigning[1], caller(), None, None) is None:
            self(target, values, casting="unsafe")

    cdef launch(
        self, tuple args, out, stream, dict attributes, site, PlanIndex plans, Outcome task
    ):
        """Returns the output, or the task if it is given one to fill in."""
        if self.arguments is not None and (attributes or len(args) != self.arity):
            args, out, attributes = self.normalize(args, out, attributes or {})
        options = options_of(attributes) if attributes else None
        made = None
        if options is not False:
            made = relaunch(self, args, out, stream, options, site, plans, task)
        if made is not None:
            return made if task is None else task.with_outputs(Task, made)
        requested = self._request(args, out, stream, attributes or {}, site, plans)
        return requested.out if task is None else requested


cdef options_of(dict attributes):
    """Their part of a plan's key, or False if the call needs more than its plan."""
    if "add_to" in attributes:
        return False
    key = attributes_key(attributes)
    return False if key.unknown else tuple(key.items)


cdef relaunch(
    Launcher kernel, tuple operands, out, given, options, site, PlanIndex plans, Outcome outcome
):
    """Start a call that is like one that has been checked and planned, and return its output.

    For any other call, those in error too, do nothing and return None.
    """
    cdef View view
    cdef Layout out_layout = None
    cdef bint has_buffer = False, has_scalar = False
    owner = None
    if not kernel.plain or not (out is None or type(out) is Buffer):
        return None
    if out is not None:
        view = <View>out
        owner, out_layout, has_buffer = view.lease.owner, view.layout, True
        if out_layout is None or view.read_only is not None:
            return None
    for operand in operands:
        if type(operand) is Buffer:
            view = <View>operand
            if view.layout is None or (has_buffer and view.lease.owner is not owner):
                return None
            if out is not None and not kernel.elementwise:
                if view.lease.storage is (<View>out).lease.storage:
                    return None
            owner, has_buffer = view.lease.owner, True
            has_scalar |= view.scalar
        elif type(operand) not in SCALARS:
            return None
    if not (given is None or isinstance(given, BaseStream)) or (has_buffer and owner is None):
        return None
    cdef BaseStream stream = <BaseStream>given
    if stream is None:
        stream = BaseContext.current_stream(owner) if has_buffer else ambient.stream()
    cdef BaseContext context = stream.context
    if (has_buffer and context is not owner) or context.sink is not None:
        return None
    if has_scalar and not kernel.pure and context.dependents.any_left():
        return None  # It may be an element, which `Operands.lent` has to see.
    if plans is None:
        plans = context.plans
    cdef BaseBinding binding = plans.look_up(kernel, operands, out_layout, options)
    if binding is None:
        return None
    return start(kernel, binding, stream, operands, None if out is None else (out,), site, outcome)


cpdef start(
    Launcher kernel,
    BaseBinding binding,
    BaseStream stream,
    tuple operands,
    tuple outs,
    site,
    Outcome outcome,
    call=None,
):
    cdef BaseContext context = stream.context
    cdef bint is_new = outs is None
    context.engine.check_submitter()
    if binding.check is not None:
        binding.check(*arrays_of(operands))
    if is_new:
        outs = allocate(stream, binding.outputs, site, kernel.scalars)
    made = outs if binding.several else outs[0] if outs else None

    error = None
    if call is None and outcome is None and needs_no_task(kernel, binding, context, operands, made):
        try:
            run_at_once(binding, stream, operands, <View>made)
            return made
        except Exception as caught:
            error = caught  # A failure needs a task after all, to be reported as any other is.

    cdef tuple scratch = allocate(stream, binding.scratch, site, False) if binding.scratch else ()
    cdef Launch node = Launch.__new__(Launch)
    node.kind, node.placement, node.gates = KERNEL, binding.placement, binding.gates
    node.first_label, node.nbytes = binding.label, binding.label_bytes
    node.binding, node.error, node.arrays = binding, error, arrays_of(operands + scratch)
    node.out = arrays_of(outs) if binding.several else (<View>made).get_array() if outs else None
    node.reads, node.writes = regions_of(operands), regions_of(outs + scratch)
    if binding.needs:
        node.kept = [reference() for reference in binding.needs]
    if not kernel.pure:
        watches = [
            watch(each.lease) if isinstance(each, View) else None
            for each in operands + scratch + outs
        ]
        written = () if call is None else call.written
        node.lending = Lending(binding.call, context.allocator, watches, written)
    if call is not None:
        node.reads, node.writes = map(tuple, call.accesses(outs + scratch))
        call.submit_prerequisites(node, [(outs + scratch)[at] for at in binding.cleans])
        node.inputs = tuple(call.intake.inputs)
    stream.push(node, site, (), outcome)
    return made


cdef tuple allocate(BaseStream stream, tuple layouts, site, bint scalars):
    if len(layouts) == 1:
        return (allocate_one(stream, layouts[0], site, scalars),)
    return tuple([allocate_one(stream, each, site, scalars) for each in layouts])


cdef View allocate_one(BaseStream stream, Layout layout, site, bint scalars):
    cdef BaseContext context = stream.context
    cdef Lease lease = None
    if context.reusable is not None and not inside():
        lease = reuse(context.reusable, context, layout, stream.reuse_strand, site)
    if lease is None:
        lease = context.pool.allocate(layout, stream.reuse_strand, site)
    cdef View made = new_view(Buffer, lease, layout, 0)
    made.scalar = scalars and not layout.ndim
    return made


cdef inline bint is_view(operand) noexcept:
    return type(operand) is Buffer or isinstance(operand, View)  # The second walks its bases.


cdef inline array_of(operand):
    return (<View>operand).get_array() if is_view(operand) else operand


cdef tuple arrays_of(tuple operands):
    if len(operands) == 2:
        return array_of(operands[0]), array_of(operands[1])
    return tuple([array_of(operand) for operand in operands])


cdef tuple regions_of(tuple operands):
    cdef Py_ssize_t count = 0
    for operand in operands:
        count += is_view(operand)
    cdef tuple regions = PyTuple_New(count)
    if count:
        PyObject_GC_UnTrack(<void *>regions)  # It goes when its task ends. See `set_tracked`.
    count = 0
    for operand in operands:
        if is_view(operand):
            region = (<View>operand).get_region()
            Py_INCREF(region)
            PyTuple_SET_ITEM(regions, count, region)
            count += 1
    return regions


cdef bint needs_no_task(
    Launcher kernel, BaseBinding binding, BaseContext context, tuple operands, out
) except -1:
    """Whether it would run to its end inside its submit, with nothing else to notice."""
    if binding.placement is not SPOT or not (kernel.pure and context.engine.is_quiet()):
        return False
    for operand in operands:
        if type(operand) is Buffer and (<View>operand).lease.storage.marks:
            return False
    return not ((<View>out).lease.storage.marks or context.dependents.may_lie_in(<View>out))


cdef int run_at_once(BaseBinding binding, BaseStream stream, tuple operands, View out) except -1:
    enter()  # So that a launch from a finalizer comes after this one.
    try:
        if type(binding.call) is not Direct or not run_on_memory(binding.call, operands, out):
            call_plan(binding, arrays_of(operands), out.get_array())
        lock()
        stream.context.engine.endings[<int>SUCCEEDED] += 1
        stream.lane.tally.succeeded += 1
        unlock()
    finally:
        leave()
        raise_held()
    return 0


cdef bint run_on_memory(Direct direct, tuple operands, View out) except -1:
    """Run an inner loop with no arrays, which a new view would take longer to make than to use."""
    cdef char *addresses[3]
    cdef Py_ssize_t at
    for at in range(len(operands) + 1):
        operand = operands[at] if at < len(operands) else out
        addresses[at] = NULL
        if type(operand) is Buffer:
            addresses[at] = (<View>operand).lease.address()
            if addresses[at] is NULL:
                return False
            addresses[at] += (<View>operand).offset
    return direct.run(addresses, operands)


cdef int call_plan(BaseBinding binding, tuple arrays, out) except -1:
    if type(binding.call) is Direct:
        (<Direct>binding.call).call(arrays, out)
    elif binding.by_position:
        binding.call(*(arrays + (out,)))
    else:
        binding.call(*arrays, out=out)
    return 0


@cython.final
cdef class Launch(Node):
    """A kernel, with the plan and the arrays that it is to run on."""

    cdef BaseBinding binding
    cdef tuple arrays
    cdef object out
    cdef object lending  # For a user's kernel, in place of the binding's call.
    cdef list kept  # The objects that its plan holds only weakly.
    cdef object error  # What it has raised already, in `run_at_once`.

    def reads_as_it_writes(self):
        return self.lending is not None

    def needs_peers(self):
        return False

    cdef run(self):
        cdef BaseBinding binding = self.binding
        if self.error is not None:
            raise self.error
        if self.placement is not SPOT:
            set_running(self)
            if binding.spread is not None:
                return binding.spread(self, self.lending or binding.by_block, self.arrays, self.out)
        if self.lending is None:
            call_plan(binding, self.arrays, self.out)
        else:
            self.lending(*self.arrays, out=self.out)

    cdef void release(self) noexcept:
        self.binding = self.arrays = self.out = self.lending = self.kept = self.error = None
