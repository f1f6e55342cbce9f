# From a buffer's operators, and from NumPy's functions, to the ops.

cdef frozenset NUMBERS = frozenset({float, int, np.float32, np.float64, np.int64})


cdef class Operator:
    cdef apply(self, tuple operands, out):
        raise NotImplementedError

    cdef assign(self, View target, values):
        raise NotImplementedError


@cython.final
cdef class Named:
    """One of the ops' names. They are in a higher layer, so it is looked up at its first use."""

    cdef str name
    cdef object found
    cdef bint is_native

    def __cinit__(self, str name):
        self.name = name

    cdef find(self, Owner owner):
        if self.found is None:
            found = getattr(owner.get_ops(), self.name)
            self.found, self.is_native = found, isinstance(found, Operator)
        return self.found

    cdef Operator native(self, Owner owner):
        return <Operator>self.found if self.is_native else <Operator?>self.find(owner)


cdef Named COPYTO = Named("copyto"), GETITEM = Named("getitem"), ASSIGN = Named("_assign")
cdef Named ARRAY_UFUNC = Named("_array_ufunc"), ARRAY_FUNCTION = Named("_array_function")
cdef Named BY_NUMPYS = Named("_by_numpys")


cdef Operator op_for(Owner owner, function, tuple args, dict keywords):
    """The op that takes this call of NumPy's just as it is, if there is one."""
    cdef tuple found = (<dict?>BY_NUMPYS.find(owner)).get(function)
    if found is None or <Py_ssize_t>found[1] != len(args):
        return None
    for each in args:
        if not (isinstance(each, View) or type(each) in NUMBERS):
            return None
    if keywords:
        for name, value in keywords.items():
            if name not in found[2] or not (value is None or isinstance(value, (int, tuple))):
                return None
    return <Operator?>found[0]


cdef inline bint is_real(operand) noexcept:
    if isinstance(operand, View):
        return (<View>operand).layout is not None and (<View>operand).layout.kind != b"c"
    return type(operand) is float or type(operand) in NUMBERS


cdef operate(View view, Named op, tuple operands, out):
    found = op.find(view.get_owner())
    # Arithmetic on a real scalar has the bits of the ufunc. For any other, `view.op` has to choose.
    if op.is_native and not (
        view.scalar and not (is_real(operands[0]) and is_real(operands[len(operands) - 1]))
    ):
        return (<Operator>found).apply(operands, out)
    return view.op(op.name)(*operands) if out is None else view.op(op.name)(*operands, out=out)


def unary_operator(str name):
    cdef Named op = Named(name)

    def apply(View self not None):
        return operate(self, op, (self,), None)

    return apply


def binary_operators(str name):
    cdef Named op = Named(name)

    def forward(View self not None, other):
        return operate(self, op, (self, other), None)

    def reflected(View self not None, other):
        return operate(self, op, (other, self), None)

    def in_place(View self not None, other):
        if self.layout is not None and self.scalar:
            return operate(self, op, (self, other), None)
        if self.scalar or self.read_only is not None:
            return self.update(name, other)
        operate(self, op, (self, other), self)
        return self

    return forward, reflected, in_place
