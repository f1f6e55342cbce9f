"""Generated programs of Python statements on arrays, and what each leaves in its variables."""

import random
import warnings

import numpy as np

from millstream import Buffer

DTYPES = ["float32", "float32", "float64", "float64", "int32", "int64", "uint8", "complex64"]
_MOST_ELEMENTS = 8000


class Program:
    """Statements are made up one by one, and kept if NumPy runs them."""

    def __init__(self, seed, *, length=14, exact=False):
        """With `exact`, it computes only with small integers, which no device rounds."""
        self._random = chance = random.Random(seed)
        self._exact = exact
        self.inputs = [self._input(np.random.default_rng([seed, each])) for each in range(3)]
        self.names, self.lines = ["a", "b", "c"], []
        while len(self.lines) < length:
            self._values = dict(zip(self.names, self.on_arrays(), strict=True))
            line = chance.choice(_STATEMENTS)(self)
            self._try(line.replace("NEW", f"v{len(self.lines)}"))

    @property
    def source(self):
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"def program(a, b, c):\n{body}    return {', '.join(self.names)}\n"

    def function(self):
        namespace = {"np": np}
        exec(self.source, namespace)
        return namespace["program"]

    def on_arrays(self):
        with np.errstate(all="ignore"):
            return self.function()(*[each.copy("K") for each in self.inputs])

    def _input(self, generator):
        chance = self._random
        shape = [
            chance.choice([1, 2, 3, 3, 4, 4, 9, 20]) for _ in range(chance.choice([1, 2, 2, 3]))
        ]
        dtype = chance.choice(["int32", "int64", "float64"] if self._exact else DTYPES)
        values = generator.integers(0, 4, shape) if self._exact else generator.normal(2, 3, shape)
        if dtype == "complex64":
            values = values + 1j * generator.normal(size=shape)
        array = np.abs(values).astype(dtype) if dtype == "uint8" else values.astype(dtype)
        order = chance.sample(range(array.ndim), array.ndim)
        return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))

    def _try(self, line):
        target, equals, _ = line.partition(" = ")
        new = [target] if equals and target.isidentifier() and target not in self.names else []
        self.lines.append(line)
        self.names += new
        try:
            with warnings.catch_warnings(action="error"):
                if all(map(self._is_fit, self.on_arrays())):
                    return
        except (AttributeError, IndexError, OverflowError, TypeError, ValueError, Warning):
            pass
        self.lines.pop()
        del self.names[len(self.names) - len(new) :]

    def _is_fit(self, value):
        if not isinstance(value, np.ndarray | np.generic) or not 0 < value.size <= _MOST_ELEMENTS:
            return False
        # Large numbers would overflow in casts, and there the processor decides.
        return bool(np.all(np.abs(value.astype("complex128")) < (100 if self._exact else 1e4)))

    # The parts of statements.

    def pick(self, *choices):
        return self._random.choice(choices)

    def variable(self):
        return self.pick(*self.names, *self.names[-3:])

    def axis(self, name):
        return self._random.randrange(max(1, self._values[name].ndim))

    def element(self, name=None):
        name = name or self.variable()
        index = [self._random.randrange(-each, each) for each in self._values[name].shape]
        return f"{name}[{tuple(index)}]"

    def piece(self):
        name = self.variable()
        items = [
            self.pick("0", "-1", ":", ":", "1:", ":-1", "::2", "::-1", ":1")
            for _ in range(self._random.randint(0, self._values[name].ndim))
        ]
        items.insert(self._random.randint(0, len(items)), self.pick("...", "None", "", "", ""))
        return f"{name}[{', '.join(filter(None, items)) or '...'}]"

    def operand(self):
        return self.pick(self.variable, self.variable, self.piece, self.element)()

    def value(self):
        return self.pick(
            self.operand(), self.operand(), self.element(), "2", "0.5", "np.float32(3)"
        )

    def chooser(self, name, axis):
        """A scalar buffer that is an index along the axis."""
        index = ["0"] * self._values[name].ndim
        index[axis : axis + 1] = [":"]
        return f"np.argmax({name}[{', '.join(index)}].real)"

    def dtype(self):
        return repr(self.pick("int64", "float64") if self._exact else self.pick(*DTYPES[1:6]))

    def operator(self):
        return self.pick("+", "-", "*") if self._exact else self.pick("+", "-", "*", "/", "**")

    def reduction(self):
        exact = ["sum", "sum", "max", "min", "cumsum", "argmax"]
        return (
            self.pick(*exact) if self._exact else self.pick(*exact, "mean", "mean", "var", "prod")
        )


def _view_or_copy(p):
    x, dtype = p.operand(), p.dtype()
    return "NEW = " + p.pick(
        *(x, x, f"{x}.T", f"{x}.ravel()", f"{x}.flatten()", f"{x}.reshape(-1)", f"{x}.real"),
        *(f"{x}.reshape(-1, 2)", f"{x}.copy()", f"np.copy({x})", f"{x}.squeeze()", f"{x}.imag"),
        *(f"{x}.astype({dtype})", f"{x}.astype({dtype}, copy=False)", f"{x}.conj()"),
        *(f"np.diagonal({x})", f"np.diag({x})", f"np.broadcast_to({x}, (2, *{x}.shape))"),
        *(f"np.einsum('ii->i', {x})", f"np.einsum('ij...->...ji', {x})", f"np.flip({x})"),
        *(f"np.lib.stride_tricks.sliding_window_view({x}, 2, 0)", f"np.atleast_2d({x})"),
        *(f"np.ravel({x})", f"np.zeros_like({x})", f"np.moveaxis({x}, 0, -1)", f"np.round({x})"),
        *(f"np.ascontiguousarray({x}, like=a)", f"np.asarray({x}, like=a)", f"np.diff({x}, 0)"),
        *(f"np.array({x}, like=a)", f"{x}.copy('F')", f"list({x})[-1]"),
    )


def _computed(p):
    x, y, name = p.operand(), p.operand(), p.variable()
    axis = p.axis(name)
    return "NEW = " + p.pick(
        *[f"{x} {p.operator()} {p.value()}"] * 5,
        *[f"np.{p.reduction()}({name}, axis={p.pick(None, axis)})"] * 5,
        *(f"-{x}", f"abs({x})", f"np.where({x}.real > 1, {x}, {y})", f"np.sort({name}, {axis})"),
        *(f"np.concatenate([{name}, {name}], {axis})", f"np.stack([{x}, {x}], -1)", f"{x} @ {y}"),
        *(f"np.roll({name}, 1, {axis})", f"np.diff({name}, axis={axis})", f"np.triu({x})"),
        *(f"{name}[{':, ' * axis}[0, -1]]", f"np.dot({x}, {y})", f"np.clip({x}.real, 0, 3)"),
        *(f"np.pad({x}, 1)", f"np.tile({x}, 1)", f"np.add({x}, {y}, order='C')", f"{x} ** 2"),
    )


def _dynamic(p):
    name = p.variable()
    axis = p.axis(name)
    line = p.chooser(name, axis).removeprefix("np.argmax")
    kept = p.pick(f"{name}[{name}.real > 1]", f"{name}[{':, ' * axis}{line} > 1]")
    return "NEW = " + p.pick(kept, f"{kept}.sum()", f"{kept}.sum(0)", f"{kept}[0]", f"{kept} * 2")


def _chosen_by_a_buffer(p):
    name = p.variable()
    axis = p.axis(name)
    row = f"{name}[{':, ' * axis}{p.chooser(name, axis)}]"
    return p.pick(f"NEW = {row}", f"NEW = {row}", f"{row} += {p.value()}", f"{row} = {p.value()}")


def _in_place(p):
    return f"{p.operand()} {p.operator()}= {p.value()}"


def _assignment(p):
    name = p.variable()
    first, second = p.element(name), p.element(name)
    return p.pick(
        *[f"{p.pick(p.piece, p.element)()} = {p.value()}"] * 3,
        f"{first}, {second} = {second}, {first}",
        f"{name}[{name}.real > 2] = {p.element()}",
        f"{p.operand()}.{p.pick('sort()', 'fill(1)')}",
    )


def _with_out(p):
    x, name = p.operand(), p.variable()
    reduction, axis = p.reduction(), p.axis(name)
    room = f"np.zeros_like(np.{reduction}({name}, {axis}), {p.dtype()})"
    return p.pick(
        f"np.{p.pick('add', 'multiply')}({x}, {p.value()}, out={p.pick(x, p.operand())})",
        f"NEW = np.multiply({x}, {p.value()}, out=np.zeros_like({x}, {p.dtype()}))",
        f"NEW = np.{reduction}({name}[...], {axis}, out={room})",
    )


_STATEMENTS = [
    *(_view_or_copy, _view_or_copy, _view_or_copy, _computed, _computed, _computed, _dynamic),
    *(_chosen_by_a_buffer, _in_place, _in_place, _in_place, _assignment, _assignment, _with_out),
]


def is_scalar(value):
    if not isinstance(value, Buffer):
        return isinstance(value, np.generic)
    try:
        hash(value)
    except TypeError:
        return True
    return False
