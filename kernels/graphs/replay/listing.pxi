# Making routines of the steps that come to NumPy's own loops.


@cython.final
cdef class Listing:
    cdef object origin_of, copies_of
    cdef list kept
    cdef dict settings  # Those of the latest step, under which these errors are to be reported.
    cdef int watched

    def __init__(self, origin_of, copies_of):
        self.origin_of, self.copies_of, self.kept = origin_of, copies_of, []

    def extend(self, Routine routine not None, list steps, Py_ssize_t start):
        cdef Py_ssize_t position
        cdef KernelStep step
        for position in range(start, len(steps)):
            if type(steps[position]) is KernelStep:
                step = <KernelStep>steps[position]
                if (recipe := step.binding.recipe) is None:
                    return position
                if not self.add(routine, step, recipe, step.operands, step.outs[0], False):
                    return position
            elif not self.add_copies(routine, steps[position]):
                return position
        return len(steps)

    cdef bint add_copies(self, Routine routine, GraphStep step) except -1:
        """If only some are added, no harm is done, since the step then makes them all again."""
        copies = self.copies_of(step)
        self.kept.append(copies)
        for recipe, source, out in copies or ():
            if not self.add(routine, step, recipe, (source,), out, False):
                return False
        return copies is not None

    cpdef bint add(
        self, Routine routine, GraphStep step, Recipe recipe, tuple operands, View out, bint is_tile
    ) except -1:
        cdef Sketch sketch
        cdef Py_ssize_t at
        cdef View view
        cdef Base base
        if len(operands) >= MOST_ARRAYS:
            return False
        sketch.is_tile, sketch.count, sketch.nanoseconds = is_tile, 0, 0
        for at in range(len(operands) + 1):
            sketch.places[at].layout = NULL
            if at < len(operands) and type(operands[at]) is not View:
                continue
            view = <View>operands[at] if at < len(operands) else out
            if view.base in out.base.aliases:
                return False
            base = view.base if view.base.home is None else view.base.home
            if not base.origin:
                base.origin = self.origin_of(base) + 1
            sketch.places[at].layout = <PyObject *>view.layout
            sketch.places[at].origin, sketch.places[at].alignment = base.origin - 1, base.alignment
            sketch.places[at].offset = view.offset + view.base.shift
        if not recipe.lay(operands, &sketch):
            return False
        # A recording is made for one errstate, so what that ignores never has to be reported.
        if step.settings is not self.settings:
            self.settings, self.watched = step.settings, step.wrap(watched_errors)()
        routine.append(&sketch, step, self.watched)
        return True
