# Remembering what an op has made of the arguments of a call, so as not to read them again.

cdef enum:
    MOST_SPELLINGS = 256
    LONGEST_SPELLING = 96
    NO_BUFFER = -1

cdef object NumpyDType = np.dtype, NumpyInt = np.int64


@cython.final
cdef class Resolved:
    """A call in the form that is launched. Once kept, it has None in place of each buffer."""

    cdef Launcher kernel
    cdef tuple operands
    cdef object out, options
    cdef dict attributes
    cdef list places  # For each operand and then the output, which of the call's buffers it is.

    cdef Resolved holding(self, list buffers):
        cdef Resolved made = Resolved.__new__(Resolved)
        cdef Py_ssize_t at, place, count = len(self.operands)
        made.kernel, made.attributes, made.options = self.kernel, self.attributes, self.options
        made.operands = PyTuple_New(count)
        for at in range(count):
            place = self.places[at]
            put(made.operands, at, self.operands[at] if place == NO_BUFFER else buffers[place])
        place = self.places[count]
        made.out = self.out if place == NO_BUFFER else buffers[place]
        return made

    cdef Resolved without(self, list buffers):
        """None if it holds anything else that may change, or that is new at each call."""
        self.places = [place_in(buffers, each) for each in (*self.operands, self.out)]
        for each, place in zip((*self.operands, self.out), self.places):
            if place == NO_BUFFER and not (type(each) in SCALARS or type(each) is Layout):
                return None
        cdef Resolved kept = self.holding([None] * len(buffers))
        kept.places = self.places
        return kept


cdef Py_ssize_t place_in(list buffers, value) noexcept:
    cdef Py_ssize_t at
    for at in range(len(buffers)):
        if buffers[at] is value:
            return at
    return NO_BUFFER


cdef Resolved resolved(Launcher op, tuple args, out, dict keywords, list buffers):
    """It adds some or all of the call's buffers to `buffers`, in order."""
    cdef Resolved call
    spelling = None if op.spellings is None else spelling_of(op, args, out, keywords, buffers)
    if spelling is not None and (known := op.spellings.get(spelling)) is not None:
        return (<Resolved>known).holding(buffers)
    call = Resolved.__new__(Resolved)
    call.kernel, call.operands, call.out, call.attributes = op.resolve(args, out, keywords)
    call.options = options_of(call.attributes) if call.attributes else None
    # If the op has asked for a dynamic shape and has got it, the call is now spelled otherwise.
    if spelling is not None and spelling == spelling_of(op, args, out, keywords, []):
        if call.options is not False and (known := call.without(buffers)) is not None:
            if len(op.spellings) >= MOST_SPELLINGS:
                op.spellings.clear()
            op.spellings[spelling] = known
    return call


cdef tuple spelling_of(Launcher op, tuple args, out, dict keywords, list buffers):
    """A key for all that the op may look at in a call. None unless the call is simple."""
    cdef list items = [len(args)]
    for each in args:
        if not spell(op, each, items, buffers):
            return None
    for name, each in keywords.items():
        items.append(name)
        if not spell(op, each, items, buffers):
            return None
    return tuple(items) if spell(op, out, items, buffers) else None


cdef bint spell(Launcher op, value, list items, list buffers) except -1:
    cdef Layout layout
    kind = type(value)
    if value is None or value is Ellipsis:
        items.append(value)
    elif kind is int or kind is bool or kind is str or kind is type or kind is NumpyInt:
        items += (kind, value)
    elif is_view(value):
        traits = (<View>value).scalar << 2
        if (layout := (<View>value).layout) is None:
            items.append((<View>value).pending.outline)
        else:
            traits |= layout.row_major | layout.is_inline << 1
            items.append(layout if op.reads_lengths else layout.kin())
        items.append(traits | (place_in(buffers, value) + 1) << 3)
        buffers.append(value)
    elif kind is tuple or kind is list:
        items += (kind, len(value))
        for each in value:
            # A list may change later, and an op keeps none that holds buffers.
            if not ((kind is tuple or is_view(each)) and spell(op, each, items, buffers)):
                return False
        return kind is tuple or len(value) > 0
    elif kind is slice:
        items.append(kind)
        return spell(op, (value.start, value.stop, value.step), items, buffers)
    elif kind in SCALARS and isinstance(value, float):
        items += (kind, value, signbit(<double>value))
    elif isinstance(value, NumpyDType) and value.isbuiltin == 1:
        items += (kind, value)
    else:
        return False
    return len(items) <= LONGEST_SPELLING
