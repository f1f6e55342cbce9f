# Launches of dynamic shape, which find their plan and their memory when they become ready.


cdef class BaseDynamicCall:
    pass


cdef tuple outline_key(Launcher kernel, tuple operands, bint has_out, options):
    """The key of a remembered `DynamicCall`, which has no lengths. None if it would need them."""
    cdef list items = [kernel.token, options, has_out]
    cdef bint is_known = True, is_row_major = True
    cdef View view
    for operand in operands:
        if not is_view(operand):
            items.append(type(operand))
            continue
        view = <View>operand
        if view.layout is None:
            items.append(view.pending.outline)
            is_known = False
        else:
            items.append(view.layout.kin())
            items.append(view.layout.row_major)
            is_row_major &= view.layout.row_major
    if is_known and (has_out or not is_row_major):
        return None
    return tuple(items)


cdef relaunch_dynamic(
    Launcher kernel, tuple operands, out, BaseStream stream, options, site, PlanIndex plans,
    Outcome outcome,
):
    """The end of `relaunch`, for a built-in op whose operands or results have dynamic shapes."""
    cdef BaseDynamicCall call = plans.dynamic_calls.get(
        outline_key(kernel, operands, out is not None, options)
    )
    if call is None:
        return None
    cdef Binding binding = None
    if call.binds_at_submit and (binding := plans.look_up(kernel, operands, None, options)) is None:
        return None
    cdef tuple outs = None if out is None else (out,)
    if stream.context.sink is not None:
        return stream.context.sink.launch_dynamic(call, binding, stream, operands, outs, site)
    return start_dynamic(call, binding, stream, operands, outs, site, outcome)


cpdef start_dynamic(
    BaseDynamicCall call,
    Binding binding,
    BaseStream stream,
    tuple operands,
    tuple outs,
    site,
    Outcome outcome,
    request=None,
):
    cdef Launcher kernel = call.kernel
    cdef DynamicLaunch node = new_dynamic_launch(call, binding, places_of(operands))
    stream.context.engine.check_submitter()
    node.kind, node.placement, node.gates = KERNEL, WORKER, call.gates
    node.reads = regions_of(operands)
    if outs is not None:
        # A view of unknown shape stands for its whole buffer, which writing it must not heal.
        node.reads += tuple([out.region for out in outs if (<View>out).layout is None])
    elif call.number is not None:
        outs = (allocate_one(stream, call.number, site, kernel.scalars),)
    if outs is None:
        node.outputs = tuple([DynamicOutput(stream.context, each) for each in call.outlines])
        outs = tuple([awaiting(output, kernel.scalars) for output in node.outputs])
    else:
        node.outs = places_of(outs)
    node.writes = regions_of(outs)
    node.note_shapes(operands)
    if not kernel.pure:
        node.watches = [watch(each.lease) if is_view(each) else None for each in operands + outs]
    if request is not None:
        node.reads, node.writes = map(tuple, request.accesses(outs))
        request.submit_prerequisites(node, ())
        node.inputs = tuple(request.intake.inputs)
    stream.push(node, site, (), outcome)
    if request is None and outcome is None:
        let_catch_up(stream.context.engine, stream.lane)
    return outs if call.several else outs[0] if outs else None


cpdef tuple places_of(tuple operands):
    return tuple([View.place(<View>each) if is_view(each) else each for each in operands])


cdef View awaiting(DynamicOutput output, bint scalars):
    cdef View made = new_view(Buffer, output.lease, None, 0)
    made.pending = output.pending
    made.scalar = scalars and not output.pending.outline.ndim
    return made


cdef DynamicLaunch new_dynamic_launch(BaseDynamicCall call, Binding binding, tuple operands):
    cdef DynamicLaunch made = DynamicLaunch.__new__(DynamicLaunch)
    made.dynamic_call, made.binding, made.operands = call, binding, operands
    made.outputs = made.watches = ()
    return made


@cython.final
cdef class DynamicLaunch(Node):
    def reads_as_it_writes(self):
        return not self.dynamic_call.kernel.pure

    def needs_peers(self):
        return False

    def let_go(self):
        self.release()

    cdef int note_shapes(self, tuple operands) except -1:
        """Until it has a plan, its label has only those that are known at submit."""
        cdef list known = [self.dynamic_call.name]
        cdef double nbytes = 0
        for operand in operands:
            if is_view(operand) and (<View>operand).layout is not None:
                known.append((<View>operand).layout)
                nbytes += <double>(<View>operand).layout.nbytes
        self.first_label, self.nbytes = known, <long long>min(nbytes, 2.0**62)
        return 0

    cdef describe(self):
        label = self.first_label if self.later_label is None else self.later_label
        if type(label) is list:
            return Label(label[0], "kernel", label[1:], self.nbytes)
        return (<Binding>label).label if type(label) is Binding else label

    cdef run(self):
        set_running(self)
        self.perform(self)

    cdef int perform(self, Node task) except -1:
        """`task` is this launch, or the replay of which it is a step."""
        cdef BaseDynamicCall call = self.dynamic_call
        cdef tuple operands = resolved_places(self.operands)
        cdef tuple outs = None if self.outs is None else resolved_places(self.outs)
        if self.binding is None and call.is_usual and (outs is None or len(outs) == 1):
            given = None if outs is None or call.kernel.bounded else (<Placed>outs[0]).layout
            self.binding = call.plans.look_up(call.kernel, operands, given, call.options)
        if self.binding is None:
            self.binding = call.bind(operands, outs)
        if task is self:
            self.later_label = self.binding.known_label or self.binding
        if not (call.is_usual and self.binding.simple and self.run_simply(task, operands, outs)):
            self.general = call.general_run(self.binding, self.outputs, self.watches)
            self.general.run(task, operands, outs, task is self)
        return 0

    cdef bint run_simply(self, Node task, tuple operands, tuple outs) except -1:
        """Run it as `start` would. False, with nothing done, if its output can't be sized first."""
        cdef Binding binding = self.binding
        cdef Layout layout = <Layout>binding.outputs[0]
        cdef Sketch sketch
        if self.dynamic_call.kernel.bounded:
            if outs is not None or not (binding.has_eager_recipe and locate(operands, &sketch)):
                return False
            if (layout := binding.recipe.measure(&sketch)) is None:
                return False
        if binding.check is not None:
            binding.check(*arrays_of(operands))
        cdef DynamicOutput output = None if outs is not None else self.outputs[0]
        cdef Placed out = outs[0] if output is None else output.reserve(layout, task.site)
        cdef Routine routine
        if binding.has_eager_recipe and lay(binding, operands, out, &sketch):
            routine = Routine.__new__(Routine)
            routine.append(&sketch, None, ALL_ERRORS)
            routine.run(None, task)
        else:
            call_plan(binding, arrays_of(operands), out.get_array())
        if output is not None:
            output.publish()
        return True

    cdef void release(self) noexcept:
        if self.general is not None:
            insist(self.general.release, ())
        self.dynamic_call = self.binding = self.general = None
        self.operands = self.outs = self.outputs = self.watches = None


cdef tuple resolved_places(tuple places):
    return tuple([(<Pending>each).resolve() if type(each) is Pending else each for each in places])
