# Finding the steps that compute again what an earlier one has.


def without_repeats(list steps, set returned):
    cdef dict latest = {}  # By the hash of a step, the position of the last such in `kept`.
    cdef dict names = {}
    cdef list kept = [], dropped = []
    cdef GraphStep step
    cdef View view
    cdef Base base
    for base in survey(steps):
        base.written_at = -1
    for step in steps:
        if names:
            rename_in(step, names)
        if type(step) is KernelStep and only_fills(step):
            key = hash_step(<KernelStep>step)
            position = latest.get(key)
            if position is not None and repeats(step, kept[position], position):
                pairs = [(a.base, b.base) for a, b in zip(step.outs, kept[position].outs)]
                # Two results must stay two buffers, since the caller may change one.
                if not any([returned.issuperset(pair) for pair in pairs]):
                    names.update(pairs)
                    returned.update([same for own, same in pairs if own in returned])
                    dropped.append(step)
                    continue
            latest[key] = len(kept)
        for view in step.own_writes():
            view.base.written_at = len(kept)
            for base in view.base.aliases:
                base.written_at = len(kept)
        kept.append(step)
    return kept, dropped, names


cdef bint only_fills(GraphStep step) except -1:
    """Whether all that it does is to give temporaries the only values that they ever have."""
    cdef View out
    for out in step.outs:
        if not (out.base.kind == "temporary" and out.base.writers == 1 and is_root(out)):
            return False
    return not (step.effects or step.written or step.adds)


cdef inline plan_of(KernelStep step):
    """It stands for the kernel and the attributes."""
    return step.binding.family or step.binding


cdef Py_ssize_t hash_step(KernelStep step) except? -1:
    plan = plan_of(step)
    cdef size_t mixed = <size_t><PyObject *>plan >> 4
    for each in step.operands:
        mixed *= 1000003
        mixed += hash_of(<View>each) if type(each) is View else <size_t>hash(each)
    return mixed & <size_t>0xFFFFFFFFFFFF


cdef bint repeats(KernelStep step, KernelStep first, Py_ssize_t position) except -1:
    if plan_of(step) is not plan_of(first) or step.stream != first.stream:
        return False
    if step.settings is not first.settings and (step.settings or first.settings):
        return False
    for own, theirs in zip(step.operands, first.operands):
        if type(own) is not type(theirs):
            return False
        if type(own) is not View:
            if repr(own) != repr(theirs) or own != theirs:  # 0.0 equals -0.0.
                return False
        elif not is_same(own, theirs) or (<View>own).base.written_at >= position:
            return False
    return [each.layout for each in step.outs] == [each.layout for each in first.outs]
