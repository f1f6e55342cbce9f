"""Python's operators and NumPy's methods on buffers, each as the op of the same meaning."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol, Self, TypeVar, cast, overload

from millstream.base.errors import DTypeError
from millstream.base.surface import Public
from millstream.memory.core import binary_operators, unary_operator
from millstream.memory.elements import Elements

T = TypeVar("T", bound="Operators")

OP_METHODS: dict[str, Callable[..., Any]] = {}
"""The methods that only call the op of their name. The ops give them their texts and signatures."""


class _Method(Protocol):
    """To a type checker, a method that returns a buffer."""

    @overload
    def __get__(self, instance: None, owner: type[T], /) -> Callable[..., T]: ...
    @overload
    def __get__(self, instance: T, owner: Any, /) -> Callable[..., T]: ...


def _method(name: str) -> _Method:
    def method(self: Any, *args: Any, **options: Any) -> Any:
        return self.op(name)(self, *args, **options)

    method.__name__, method.__qualname__ = name, f"Buffer.{name}"
    OP_METHODS[name] = method
    return cast(_Method, method)


def _forward(name: str) -> Callable[[T, Any], T]:
    return binary_operators(name)[0]


def _equality(name: str, with_none: str) -> Callable[[T, Any], T]:
    """`with_none` names the op that gives what NumPy does for None, which equals no element."""

    def compare(self: Any, other: object) -> Any:
        if other is not None:
            return self.op(name)(self, other)
        return NotImplemented if self.is_scalar() else self.op(with_none)(self, bool)

    return compare


def _binary(name: str) -> tuple[Callable[[T, Any], T], ...]:
    """The forward, reflected and in-place forms."""
    return binary_operators(name)


def _pairs(name: str) -> tuple[Callable[[T, Any], tuple[T, T]], ...]:
    """The forward and reflected forms of an op with two outputs."""
    return binary_operators(name)[:2]


class Operators(Elements, metaclass=Public):
    __slots__ = ()

    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("subtract")
    __mul__, __rmul__, __imul__ = _binary("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide")
    __mod__, __rmod__, __imod__ = _binary("remainder")
    __pow__, __rpow__, __ipow__ = _binary("_power")
    __matmul__, __rmatmul__, __imatmul__ = _binary("matmul")
    __and__, __rand__, __iand__ = _binary("bitwise_and")
    __or__, __ror__, __ior__ = _binary("bitwise_or")
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("left_shift")
    __rshift__, __rrshift__, __irshift__ = _binary("right_shift")

    __divmod__, __rdivmod__ = _pairs("divmod")

    __lt__ = _forward("less")
    __le__ = _forward("less_equal")
    __gt__ = _forward("greater")
    __ge__ = _forward("greater_equal")
    __eq__ = _equality("equal", "zeros_like")  # type: ignore[assignment]
    __ne__ = _equality("not_equal", "ones_like")  # type: ignore[assignment]

    __neg__ = unary_operator("negative")
    __pos__ = unary_operator("positive")
    __abs__ = unary_operator("absolute")
    __invert__ = unary_operator("invert")

    def __round__(self, ndigits: int | None = None) -> Self:
        """Without `ndigits`, Python's result would be an int."""
        return self._no_value() if ndigits is None else self.op("round")(self, ndigits)

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argsort = _method("argsort")
    clip = _method("clip")
    cumprod = _method("cumprod")
    cumsum = _method("cumsum")
    diagonal = _method("diagonal")
    dot = _method("dot")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    prod = _method("prod")
    repeat = _method("repeat")
    round = _method("round")
    searchsorted = _method("searchsorted")
    std = _method("std")
    sum = _method("sum")
    take = _method("take")
    trace = _method("trace")
    var = _method("var")

    def nonzero(self, *, out: object = None, stream: object = None) -> tuple[Self, ...]:
        """The indices of the elements that are not zero, with a buffer for each axis."""
        return cast("tuple[Self, ...]", self.op("nonzero")(self, out=out, stream=stream))

    def sort(
        self,
        axis: int = -1,
        kind: str | None = None,
        *,
        stable: bool | None = None,
        stream: object = None,
    ) -> None:
        """Sort in place, as NumPy's method does. `ops.sort` makes a sorted copy."""
        self.op("sort")(self, axis, kind, stable=stable, out=self, stream=stream)

    def _no_value(self, *args: object, **options: object) -> NoReturn:
        raise DTypeError(
            "A buffer's values may not have been computed yet, so it can't be converted. "
            "Use `await buffer.numpy()`."
        )

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise DTypeError(
            "A buffer's values may not have been computed yet, so it can't become an array. Use "
            "`await buffer.numpy()`. To go on with buffers, write np.asarray(x, like=x) for "
            "np.asarray(x), np.stack(buffers) for np.array(buffers), and "
            "ms.ops.take(array, buffer, 0) for array[buffer]."
        )

    __bool__ = __float__ = __int__ = __complex__ = __index__ = item = tolist = _no_value

    def __format__(self, specification: str) -> str:
        return self._no_value() if specification else str(self)
