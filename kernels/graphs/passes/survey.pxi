# What several passes need: each base's uses, and putting one base in another's place.


def survey(list steps):
    cdef list bases = []
    cdef object mark = object()
    cdef GraphStep step
    cdef View view
    cdef Base base
    cdef Py_ssize_t position
    cdef int writing
    for position in range(len(steps)):
        step = steps[position]
        for writing in range(2):
            for view in step.own_writes() if writing else step.own_reads():
                base = view.base
                if base.mark is not mark:
                    base.mark, base.first, base.stream = mark, position, step.stream
                    base.writers = base.uses = 0
                    bases.append(base)
                base.last, base.uses, base.writers = position, base.uses + 1, base.writers + writing
                base.has_records |= view.layout is not None and view.layout.kind == b"V"
                if base.stream != step.stream:
                    base.stream = -1
    return bases


def rename(list steps, dict names):
    for step in steps if names else ():
        rename_in(step, names)


cdef int rename_in(GraphStep step, dict names) except -1:
    step.operands, step.outs = renamed(step.operands, names), renamed(step.outs, names)
    if type(step) is KernelStep:
        (<KernelStep>step).cleans = renamed((<KernelStep>step).cleans, names)
    return 0


cpdef tuple renamed(tuple operands, dict names):
    cdef View view
    cdef list changed = None
    for position in range(len(operands)):
        if type(operands[position]) is View:
            view = <View>operands[position]
            if (base := names.get(view.base)) is not None:
                changed = changed or list(operands)
                changed[position] = View(base, view.layout, view.offset, view.chain)
    return operands if changed is None else tuple(changed)
