# What several passes need: each base's uses, and putting one base in another's place.


def survey(list steps):
    cdef list bases = []
    cdef object mark = object()
    cdef GraphStep step
    cdef Py_ssize_t position
    for position in range(len(steps)):
        step = steps[position]
        # It makes no list of a plain step's views, which would take most of the time.
        is_plain = not (step.adds or step.written) and type(step) is KernelStep
        for view in step.operands if is_plain else tuple(step.own_reads()):
            if type(view) is View:
                note_use(<View>view, False, step.stream, position, mark, bases)
        is_plain = is_plain and not (<KernelStep>step).scratch
        for view in step.outs if is_plain else tuple(step.own_writes()):
            note_use(<View>view, True, step.stream, position, mark, bases)
    return bases


cdef inline int note_use(
    View view, bint writing, Py_ssize_t stream, Py_ssize_t position, mark, list bases
) except -1:
    cdef Base base = view.base
    if base.mark is not mark:
        base.mark, base.first, base.stream = mark, position, stream
        base.writers = base.uses = 0
        base.ends_unread = base.is_overwritten = False
        bases.append(base)
    base.last, base.uses, base.writers = position, base.uses + 1, base.writers + writing
    base.is_overwritten |= writing and base.ends_unread and not base.external and is_whole(view)
    base.ends_unread = writing
    base.has_records |= view.layout is not None and view.layout.kind == b"V"
    if base.stream != stream:
        base.stream = -1
    return 0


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
