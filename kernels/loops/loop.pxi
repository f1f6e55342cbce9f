# Inner loops, and the numbers that they are given.

cdef struct CallInfo:  # What a capsule named "numpy_1.24_ufunc_call_info" holds.
    Function function
    unsigned char needs_gil
    unsigned char sets_no_errors


@cython.final
cdef class Loop:
    @staticmethod
    def of_ufunc(capsule, str name, dtypes, bint exact):
        cdef CallInfo *info = <CallInfo *>PyCapsule_GetPointer(
            capsule, "numpy_1.24_ufunc_call_info"
        )
        if info.needs_gil:
            raise ValueError("This loop needs the GIL.")
        cdef Loop made = new_loop(info.function, None if info.sets_no_errors else name, dtypes)
        made.kept, made.exact, made.is_quick = capsule, exact, exact and made.is_quick
        return made

    @staticmethod
    def cast(source, target):
        if source == target:
            return new_loop(own_function(ms_copy, source.itemsize), None, (source, target))
        cdef int row = CAST_TYPES.index(source), column = CAST_TYPES.index(target)
        return new_loop(own_function(ms_casts[row][column], 0), "cast", (source, target))

    @staticmethod
    def choose(dtype):
        dtypes = np.dtype(bool), dtype, dtype, dtype
        return new_loop(own_function(ms_choose, dtype.itemsize), None, dtypes)

    @staticmethod
    def scalar_power(dtype):
        cdef InnerLoop loop = power_of_float if dtype.char == "f" else power_of_double
        return new_loop(own_function(loop, 0), "scalar power", [dtype] * 3)

    def after(self, casts, *, bint spreads=False):
        cdef Loop made = self.named(self.name and self.name.decode()), cast
        cdef list forms = list(self.forms)
        for at, cast in casts.items():
            if made.inner.sizes[at] > sizeof(double):
                raise ValueError("It would convert to too wide a dtype.")
            made.inner.conversions[at], forms[at] = cast.inner.function, cast.forms[0]
        made.forms, made.spreads = tuple(forms), spreads
        return made

    def named(self, name):
        cdef Loop made = Loop.__new__(Loop)
        made.inner, made.kept, made.forms = self.inner, self.kept, self.forms
        made.exact, made.is_quick, made.spreads = self.exact, self.is_quick, self.spreads
        made.name = self.name and name and name.encode()
        return made


cdef Function own_function(InnerLoop loop, size_t size) noexcept:
    return Function(loop, NULL, <void *>size)


cdef Loop new_loop(Function function, name, dtypes):
    cdef Loop made = Loop.__new__(Loop)
    made.inner.function, made.inner.arrays = function, len(dtypes)
    made.name, made.exact = name and name.encode(), True
    made.forms = tuple([layout_of((), dtype) for dtype in dtypes])
    made.is_quick = all([dtype.char in "?fd" for dtype in dtypes])
    for at, dtype in enumerate(dtypes):
        made.inner.sizes[at] = dtype.itemsize
    return made


cdef bint place_number(Place *place, value, Layout form) except -1:
    """False unless NumPy would convert it to that dtype just so, with no warning."""
    cdef long long whole = 0
    cdef int overflow = 1
    place.layout, place.origin, place.offset = <PyObject *>form, OWN, 0
    place.alignment = sizeof(double)
    if form.itemsize > <Py_ssize_t>sizeof(Number):
        return False
    if type(value) is int:
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
    cdef bint is_exact = type(value) is float or (not overflow and -(2**24) <= whole <= 2**24)
    if form.kind == b"f" and is_exact:
        place.number.wide = value
        if form.itemsize == sizeof(double):
            return True
        if form.itemsize == sizeof(float):
            if not place.number.wide or FLT_MIN <= fabs(place.number.wide) <= FLT_MAX:
                place.number.single = <float>place.number.wide
                return True
    elif form.kind == b"i" and form.itemsize == sizeof(long long) and not overflow:
        place.number.whole = whole
        return True
    if type(value) is not form.dtype.type and (value := converted(value, form.dtype)) is None:
        return False
    memcpy(&place.number, <char *><PyObject *>value + sizeof(PyObject), form.itemsize)
    return True


cdef converted(value, dtype):
    if np.iscomplexobj(value) and dtype.kind != "c":
        return None
    try:
        with np.errstate(all="raise"):
            return np.array(value, dtype)[()]
    except (ArithmeticError, TypeError, ValueError):
        return None
