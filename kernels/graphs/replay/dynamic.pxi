# Steps of dynamic shape, which each replay plans and allocates for as it comes to them.


@cython.final
cdef class DynamicBases:
    cdef Owner owner
    cdef dict roots  # Each base's `Pending`.
    cdef dict outputs  # They keep its own bases allocated.

    def __cinit__(self, Owner owner not None):
        self.owner, self.roots, self.outputs = owner, {}, {}

    cpdef adopt(self, Base base, Buffer buffer):
        self.roots[base] = buffer.pending or Pending(buffer.outline(), buffer.place())

    cpdef DynamicOutput output(self, Base base, outline):
        cdef DynamicOutput output = self.outputs.get(base)
        if output is None:
            output = self.outputs[base] = DynamicOutput(self.owner, outline)
            self.roots[base] = output.pending
        return output

    cpdef release(self, bases):
        for base in bases:
            self.outputs.pop(base, None)

    cdef Placed place(self, View view):
        """Once its base has been written."""
        if view.base not in self.roots:
            self.adopt(view.base, view.base.buffer)
        cdef Pending pending = self.roots[view.base]
        if view.chain is not None and (<Pending>view.chain).parent is not None:
            for step, outline in view.chain.steps():
                pending = pending.view(step, outline)
        return pending.resolve()


@cython.final
cdef class LateStep:
    cdef GraphStep step
    cdef BaseDynamicCall call
    cdef Binding binding
    cdef tuple outs  # Empty if it allocates them.
    cdef list operand_slots, out_slots  # In the table. None for a number or a dynamic shape.
    cdef object fill, lent, spent

    def __init__(self, GraphStep step not None, table, lent, spent, fill=None):
        self.step, self.lent, self.spent, self.fill = step, lent, spent, fill
        if fill is None:
            self.call, self.binding = step.call, step.binding
        self.outs = () if fill is None and self.call.outlines else step.outs
        self.operand_slots, self.out_slots = [
            [table.slot(each) if type(each) is View and each.layout else None for each in views]
            for views in (step.operands, self.outs)
        ]

    def __call__(self, list arrays, run):
        cdef DynamicBases dynamic = run.dynamic
        cdef tuple outs = places_in(self.outs, self.out_slots, arrays, dynamic)
        if self.fill is None:
            self.launch(arrays, outs, run, dynamic)
        else:
            self.fill(outs)
        if self.spent:
            dynamic.release(self.spent)

    cdef int launch(self, list arrays, tuple outs, run, DynamicBases dynamic) except -1:
        cdef tuple operands = places_in(self.step.operands, self.operand_slots, arrays, dynamic)
        cdef DynamicLaunch launch = new_dynamic_launch(self.call, self.binding, operands)
        if self.call.outlines:
            launch.outputs = self.outputs(dynamic, run)
        elif outs:
            launch.outs = outs
        if not self.call.kernel.pure:
            given = self.step.operands + self.step.outs
            launch.watches = [run.watches.get(e.base) if type(e) is View else None for e in given]
        cdef object context = PyContext_CopyCurrent()  # A kernel may set variables in it.
        PyContext_Enter(context)
        try:
            launch.perform(run.node)
        finally:
            PyContext_Exit(context)
            if self.spent is None:
                run.launches.append(launch)
            else:
                launch.release()
        return 0

    cdef tuple outputs(self, DynamicBases dynamic, run):
        cdef list found = []
        cdef Py_ssize_t at
        for at in range(len(self.call.outlines)):
            base = (<View>self.step.outs[at]).base
            found.append(output := dynamic.output(base, self.call.outlines[at]))
            if base in self.lent and base not in run.watches:
                run.watches[base] = watch(output.lease)
        return tuple(found)


cdef tuple places_in(tuple views, list slots, list arrays, DynamicBases dynamic):
    cdef list found = list(views)
    cdef Py_ssize_t at
    cdef View view
    for at in range(len(views)):
        if type(views[at]) is View:
            view = <View>views[at]
            if view.layout is None:
                found[at] = dynamic.place(view)
            else:
                found[at] = Placed(view.layout, view.offset, arrays[slots[at]])
    return tuple(found)
