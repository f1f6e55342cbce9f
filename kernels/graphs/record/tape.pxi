# Taking down a launch whose plan is known.

cdef enum:
    FIRST_SWEEP = 64
    FEW_BYTES = 64  # Of attributes. More count towards what a graph's cache may keep.


@cython.final
cdef class PlaceholderLease(Lease):
    cdef readonly Base stands_for
    cdef readonly str graph
    cdef public bint expired


cdef class Tape:
    cdef readonly str name
    cdef readonly Owner context
    cdef readonly list steps
    cdef readonly Dependents dependents
    cdef readonly dict streams, captured
    cdef object placeholder, outer
    cdef Returns returns
    cdef list buffers  # Weak references to its placeholders, which all its leases add to.
    cdef Py_ssize_t sweep_at
    cdef list variables  # What the context held when `known_settings` was found.
    cdef dict known_settings

    def __init__(self, str name, Owner context, Dependents dependents, placeholder):
        self.name, self.context, self.dependents = name, context, dependents
        self.steps, self.streams, self.captured, self.buffers = [], {}, {}, []
        self.placeholder, self.returns, self.sweep_at = placeholder, Returns(), FIRST_SWEEP
        self.outer, self.variables = contextvars.copy_context(), []

    def placeholders(self):
        found = {id(each): each for reference in self.buffers if (each := reference()) is not None}
        return [each for each in found.values() if (<Buffer>each).lease.buffers is self.buffers]

    cpdef PlaceholderLease lease_for(self, Base base):
        cdef PlaceholderLease lease = PlaceholderLease.__new__(PlaceholderLease)
        lease.owner, lease.returns, lease.buffers = self.context, self.returns, self.buffers
        lease.storage, lease.stands_for, lease.graph = Storage.__new__(Storage), base, self.name
        return lease

    cpdef Buffer known(self, Base base):
        return new_view(self.placeholder, self.lease_for(base), base.layout, 0)

    cpdef View view(self, Buffer buffer):
        cdef Lease lease = buffer.lease
        if lease.owner is not self.context:
            buffer.check_use(self.context)
        if lease.buffers is not self.buffers:
            base = self.captured.get(buffer.pending or lease) or self.capture(buffer)
            return view_of(base, buffer.layout, buffer.offset)
        cdef View view = view_of((<PlaceholderLease>lease).stands_for, buffer.layout, buffer.offset)
        view.chain = buffer.pending
        return view

    cpdef Py_ssize_t number_of(self, stream) except -1:
        return self.streams.setdefault(stream, len(self.streams))

    cpdef dict settings(self):
        # A context's mapping is immutable, so it is the same object until a variable is set.
        cdef list variables = get_referents(PyContext_CopyCurrent())
        if not are_identical(variables, self.variables):
            self.variables, self.known_settings = variables, set_since(self.outer)
        return self.known_settings

    def launch(self, kernel, Binding binding, BaseStream stream, tuple operands, out, site):
        if stream.context is not self.context or binding.needs or binding.kept_bytes > FEW_BYTES:
            return None
        self.context.check_caller()
        if binding.check is not None:
            binding.check(*operands)
        cdef Buffer result = self.result(kernel, binding.outputs[0]) if out is None else out
        cdef KernelStep step = self.kernel_step(kernel, binding, stream, operands, (result,), site)
        if not step.settings:  # Then it holds nothing of the program's, and so is in no cycle.
            PyObject_GC_UnTrack(<void *>step)
        PyObject_GC_UnTrack(<void *>step.operands)
        PyObject_GC_UnTrack(<void *>step.outs)
        if out is not None and self.may_disturb(result, (<View>step.outs[0]).base):
            self.add(step)
        else:
            self.steps.append(step)
        if len(self.buffers) > self.sweep_at:
            self.buffers[:] = [each for each in self.buffers if each() is not None]
            self.sweep_at = FIRST_SWEEP + 2 * len(self.buffers)
        return result

    cpdef Buffer result(self, kernel, Layout layout):
        cdef Buffer made = Tape.known(self, new_temporary(layout))
        made.scalar = not layout.ndim and kernel.scalars
        return made

    cpdef KernelStep kernel_step(
        self, kernel, Binding binding, stream, tuple operands, tuple outs, site
    ):
        cdef KernelStep step = KernelStep.__new__(KernelStep)
        step.kernel, step.binding, step.nbytes, step.site = kernel, binding, binding.nbytes, site
        step.stream, step.settings = Tape.number_of(self, stream), Tape.settings(self)
        step.operands, step.outs = self.views(operands), self.views(outs)
        step.gates = binding.gates
        step.written = step.shares = step.scratch = step.cleans = ()
        if not binding.simple:
            step.scratch = tuple([new_temporary(layout).root for layout in binding.scratch])
            step.cleans = tuple([(step.outs + step.scratch)[place] for place in binding.cleans])
        return step

    cdef tuple views(self, tuple operands):
        return tuple([
            Tape.view(self, <Buffer>each) if isinstance(each, Buffer) else each for each in operands
        ])

    cdef bint may_disturb(self, Buffer target, Base base) except -1:
        """False if a write of it needs nothing done for any element or mirror."""
        if self.dependents.may_lie_in(target):
            return True
        for reference in self.dependents.elements if base.external else ():
            element = reference()
            # An argument may be the same memory as another, or as a buffer that is captured.
            if element is not None and (<Buffer>element).lease is not target.lease:
                is_real = (<Buffer>element).lease.buffers is not self.buffers
                if base.aliases or (is_real and base.buffer is None):
                    return True
        return False


cdef object get_referents = gc.get_referents


cdef inline bint are_identical(list some, list others) except -1:
    cdef Py_ssize_t at
    for at in range(len(some) if len(some) == len(others) else 0):
        if some[at] is not others[at]:
            return False
    return len(some) == len(others)
