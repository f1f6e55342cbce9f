# cython: boundscheck=False, wraparound=False
"""Launching a kernel. `core.pyi` says what each name does.

Every launch is made by `start`, or if a shape is dynamic by `start_dynamic`. A call that is new, or
unusual, is first checked and planned by `Kernel._request`. One that has been made before finds its
plan in the cache instead.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.math cimport signbit

from millstream.base.native cimport caller, enter, insist, leave, lock, raise_held, unlock
from millstream.kernels.loops.machine cimport (
    ABSOLUTE,
    ALL_ERRORS,
    MOST_ARRAYS,
    Place,
    Routine,
    Sketch,
    run_sketch,
)
from millstream.memory.core cimport (
    DynamicOutput,
    Lease,
    Pending,
    Placed,
    View,
    new_view,
    obtain_lease,
    watch,
)
from millstream.streams.core cimport BaseContext, BaseStream, new_task, set_running
from millstream.streams.engine.core cimport SUCCEEDED, Node, Outcome, let_catch_up

import numpy as np

from millstream.base.errors import UsageError
from millstream.kernels.loops import blocks, tiles
from millstream.kernels.signature import SCALARS as SCALAR_TYPES
from millstream.kernels.signature import attributes_key
from millstream.memory.buffer import Buffer as PublicBuffer
from millstream.memory.core import Lending
from millstream.streams import ambient
from millstream.streams.engine.work import Kind, Placement
from millstream.streams.task import Task as PublicTask
from millstream.tracing.record.records import Label

cdef extern from *:
    void PyObject_GC_UnTrack(void *value)

cdef object KERNEL = Kind.KERNEL, SPOT = Placement.SPOT
cdef frozenset SCALARS = SCALAR_TYPES
cdef object Buffer = PublicBuffer, Task = PublicTask

cdef enum:
    AT_ONCE_NS = 10_000  # Loops that take less are run inside their submit, on an idle device.
    TILE_ELEMENTS = 16 << 10

include "bindings.pxi"
include "spellings.pxi"
include "dynamic.pxi"


cdef class Launcher(Operator):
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
        cdef Launcher kernel = self
        cdef Resolved call
        cdef list buffers
        options = None
        if self.arguments is not None and (attributes or len(args) != self.arity):
            buffers = []
            call = resolved(self, args, out, attributes or {}, buffers)
            # A buffer that is no operand still says which device is meant.
            if call.kernel is not self or type(call.out) is Layout:
                stream = self.choose_stream(stream, buffers, args, attributes or {}, out)
            kernel, args, out = call.kernel, call.operands, call.out
            attributes, options = call.attributes, call.options
            if type(out) is Layout:
                out = allocate_for(stream, out, site)
        elif attributes:
            options = options_of(attributes)
        if kernel.view is not None and out is None and task is None:
            first = args[0].out if isinstance(args[0], Task) else args[0]
            if is_view(first):
                view = kernel.view(first, *args[1:], **(attributes or {}))
                if view is not None:
                    return view
        made = None
        if options is not False:
            made = relaunch(kernel, args, out, stream, options, site, plans, task)
        if made is not None:
            return made if task is None else task.with_outputs(Task, made)
        requested = kernel._request(args, out, stream, attributes or {}, site, plans)
        return requested.out if task is None else requested

    cdef BaseStream choose_stream(self, given, list buffers, tuple args, dict keywords, out):
        if isinstance(given, BaseStream):
            return given
        owner = (<View>buffers[0]).lease.owner if buffers and given is None else None
        if owner is None:
            return self._stream_for(given, *args, *keywords.values(), out)
        return BaseContext.current_stream(owner)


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
    cdef bint has_buffer = False, has_scalar = False, is_dynamic = kernel.bounded
    owner = None
    if not (kernel.plain or kernel.bounded) or not (out is None or is_view(out)):
        return None
    if out is not None:
        view = <View>out
        owner, out_layout, has_buffer = view.lease.owner, view.layout, True
        is_dynamic |= out_layout is None
        if view.read_only is not None:
            return None
    for operand in operands:
        if is_view(operand):
            view = <View>operand
            if has_buffer and view.lease.owner is not owner:
                return None
            if out is not None and not kernel.may_alias:
                if view.lease.storage is (<View>out).lease.storage:
                    return None
            owner, has_buffer = view.lease.owner, True
            has_scalar |= view.scalar
            is_dynamic |= view.layout is None
        elif type(operand) not in SCALARS:
            return None
    if not (given is None or isinstance(given, BaseStream)) or (has_buffer and owner is None):
        return None
    cdef BaseStream stream = <BaseStream>given
    if stream is None:
        stream = BaseContext.current_stream(owner) if has_buffer else ambient.stream()
    cdef BaseContext context = stream.context
    if has_buffer and context is not owner:
        return None
    sink = context.sink
    # Only the general path sees that arguments overlap, or makes a task that stands for a step.
    if sink is not None:
        if outcome is not None or not kernel.pure or (out is not None and not kernel.may_alias):
            return None
    if has_scalar and not kernel.pure and context.dependents.any_left():
        return None  # It may be an element, which `Operands.lent` has to see.
    if plans is None:
        if context.known_plans is None:
            context.known_plans = context.plans
        plans = <PlanIndex>context.known_plans
    if is_dynamic:
        return relaunch_dynamic(kernel, operands, out, stream, options, site, plans, outcome)
    cdef Binding binding = plans.look_up(kernel, operands, out_layout, options)
    if binding is None:
        return None
    if sink is not None:
        return sink.launch(kernel, binding, stream, operands, out, site)
    return start(kernel, binding, stream, operands, out, site, outcome)


cpdef start(
    Launcher kernel,
    Binding binding,
    BaseStream stream,
    tuple operands,
    made,
    site,
    Outcome outcome,
    call=None,
):
    cdef BaseContext context = stream.context
    context.engine.check_submitter()
    if binding.check is not None:
        binding.check(*(operands if kernel.pure else arrays_of(operands)))
    cdef bint is_new = made is None
    if made is None and binding.several:
        made = allocate(stream, binding.outputs, site, kernel.scalars)
    elif made is None and binding.outputs:
        made = allocate_one(stream, binding.outputs[0], site, kernel.scalars)

    cdef Sketch sketch
    cdef bint is_laid = binding.has_eager_recipe and lay(binding, operands, made, &sketch)
    cdef bint is_quick = binding.placement is SPOT or (
        is_laid and sketch.nanoseconds < AT_ONCE_NS and not binding.is_shared
    )
    error = None
    cdef bint is_direct = is_quick and call is None and outcome is None
    if is_direct and needs_no_task(kernel, context, operands, made, is_new):
        try:
            run_at_once(binding, stream, operands, <View>made, &sketch if is_laid else NULL)
            return made
        except Exception as caught:
            error = caught  # A failure needs a task after all, to be reported as any other is.

    cdef tuple outs = made if binding.several else () if made is None else (made,)
    cdef tuple scratch = allocate(stream, binding.scratch, site, False) if binding.scratch else ()
    cdef Launch node = Launch.__new__(Launch)
    node.kind, node.placement, node.gates = KERNEL, binding.placement, binding.gates
    node.first_label, node.nbytes = binding.known_label or binding, binding.nbytes
    node.binding, node.error = binding, error
    if is_laid:
        node.routine = Routine.__new__(Routine)
        PyObject_GC_UnTrack(<void *>node.routine)
        node.routine.append(&sketch, None, ALL_ERRORS)
        node.segments = segments_of(operands, <View>made)
    else:
        node.arrays = arrays_of(operands + scratch)
        node.out = arrays_of(outs) if binding.several else array_of(made)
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
    if is_direct and is_laid:
        let_catch_up(context.engine, stream.lane)
    return made


cdef allocate_for(BaseStream stream, Layout layout, site):
    """An output whose layout the op has chosen, where its plan doesn't."""
    stream.context.engine.check_submitter()
    if stream.context.sink is None:
        return allocate_one(stream, layout, site, False)
    return stream.context.allocate(layout, stream.reuse_strand, site)


cdef tuple allocate(BaseStream stream, tuple layouts, site, bint scalars):
    return tuple([allocate_one(stream, each, site, scalars) for each in layouts])


cdef View allocate_one(BaseStream stream, Layout layout, site, bint scalars):
    cdef Lease lease = obtain_lease(stream.context, layout, stream.reuse_strand, site, True)
    cdef View made = new_view(Buffer, lease, layout, 0)
    made.scalar = scalars and not layout.ndim
    return made


cdef inline bint is_view(operand) noexcept:
    # The last test walks its bases.
    return type(operand) is Buffer or (type(operand) is not float and isinstance(operand, View))


cdef inline array_of(operand):
    if is_view(operand):
        return (<View>operand).get_array()
    return (<Placed>operand).get_array() if type(operand) is Placed else operand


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
            put(regions, count, (<View>operand).get_region())
            count += 1
    return regions


cdef inline bint lay(Binding binding, tuple operands, out, Sketch *sketch) except -1:
    """Lay its loops on raw memory, since a new view's array takes longer to make than to use."""
    if not (locate(operands, sketch) and locate_one(out, &sketch.places[len(operands)])):
        return False
    sketch.is_tile, sketch.count, sketch.nanoseconds = False, 0, 0
    return binding.recipe.lay(operands, sketch)


cdef inline bint locate(tuple operands, Sketch *sketch) except -1:
    """Fill in the operands' places. False if one has no address."""
    cdef Py_ssize_t at, count = len(operands)
    if count >= MOST_ARRAYS:
        return False
    for at in range(count):
        if not locate_one(operands[at], &sketch.places[at]):
            return False
    return True


cdef inline bint locate_one(operand, Place *place) except -1:
    cdef char *address
    if is_view(operand):
        address, place.layout = (<View>operand).lease.address(), <PyObject *>(<View>operand).layout
        place.offset = <Py_ssize_t>address + (<View>operand).offset
    elif type(operand) is Placed:
        address, place.layout = (<Placed>operand).address, <PyObject *>(<Placed>operand).layout
        place.offset = <Py_ssize_t>address
    else:
        place.layout = NULL
        return True
    place.origin, place.alignment = ABSOLUTE, 0
    return address is not NULL


cdef segments_of(tuple operands, View out):
    """What keeps their memory from going back to the system: one segment, or nested pairs."""
    found = first = out.lease.block.segment
    for operand in operands:
        if is_view(operand) and (<View>operand).lease.block.segment is not first:
            found = found, (<View>operand).lease.block.segment
            PyObject_GC_UnTrack(<void *>found)
    return found


cdef bint needs_no_task(
    Launcher kernel, BaseContext context, tuple operands, out, bint is_new
) except -1:
    """Whether it would run to its end inside its submit, with nothing else to notice."""
    if not (kernel.pure and context.engine.is_quiet()):
        return False
    for operand in operands:
        if is_view(operand) and (<View>operand).lease.storage.marks:
            return False
    if (<View>out).lease.storage.marks:
        return False
    return is_new or not context.dependents.may_lie_in(<View>out)


cdef int run_at_once(
    Binding binding, BaseStream stream, tuple operands, View out, Sketch *sketch
) except -1:
    enter()  # So that a launch from a finalizer comes after this one.
    try:
        if sketch is NULL:
            call_plan(binding, arrays_of(operands), out.get_array())
        else:
            run_sketch(sketch)
        lock()
        stream.context.engine.endings[<int>SUCCEEDED] += 1
        stream.lane.tally.succeeded += 1
        unlock()
    finally:
        leave()
        raise_held()
    return 0


cdef int call_plan(Binding binding, tuple arrays, out) except -1:
    if binding.by_position:
        binding.call(*(arrays + (out,)))
    else:
        binding.call(*arrays, out=out)
    return 0


@cython.final
cdef class Launch(Node):
    """A kernel, with its loops, or else with the arrays that its plan is to run on."""

    cdef Binding binding
    cdef Routine routine
    cdef object segments
    cdef tuple arrays
    cdef object out
    cdef object lending  # For a user's kernel, in place of the binding's call.
    cdef list kept  # The objects that its plan holds only weakly.
    cdef object error  # What it has raised already, in `run_at_once`.

    def reads_as_it_writes(self):
        return self.lending is not None

    def needs_peers(self):
        return False

    cdef describe(self):
        label = self.first_label
        return (<Binding>label).label if type(label) is Binding else label

    cdef run(self):
        if self.error is not None:
            raise self.error
        if self.placement is not SPOT:
            set_running(self)
        if self.binding.is_shared:
            return self.run_shared()
        if self.routine is not None:
            self.routine.run(None, self)
        elif self.lending is None:
            call_plan(self.binding, self.arrays, self.out)
        else:
            self.lending(*self.arrays, out=self.out)

    cdef run_shared(self):
        cdef Layout out = <Layout>self.binding.outputs[0]
        threads = self.binding.threads
        share = max(1, out.size // (4 * threads))
        if self.routine is not None:
            self.routine.cut(min(share, TILE_ELEMENTS), 0, False)
            return tiles.run(self.routine, None, self, threads)
        share = min(share, max(1, blocks.SHARED_BLOCK_BYTES // out.itemsize))
        calls = blocks.Calls.of(self.lending or self.binding.by_block, self.arrays, self.out, share)
        return tiles.run(calls, None, self, threads)

    cdef void release(self) noexcept:
        self.binding = self.routine = self.segments = self.arrays = self.out = None
        self.lending = self.kept = self.error = None
