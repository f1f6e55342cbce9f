"""Python's operators on buffers, each as the op of the same meaning."""

from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar

from millstream.base.errors import DTypeError

T = TypeVar("T", bound="Operators")


def _unary(name: str) -> Callable[[T], T]:
    return lambda self: self._op(name)(self)


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **options: Any) -> Any:
        return self._op(name)(self, *args, **options)

    method.__name__, method.__qualname__ = name, f"Buffer.{name}"
    return method


def _forward(name: str) -> Callable[[T, Any], T]:
    return lambda self, other: self._op(name)(self, other)


def _reflected(name: str) -> Callable[[T, Any], T]:
    return lambda self, other: self._op(name)(other, self)


def _equality(name: str) -> Callable[[Any, object], Any]:
    """Declines None, so that `None in buffers` asks about identity instead of raising."""
    return lambda self, other: NotImplemented if other is None else self._op(name)(self, other)


def _binary(name: str) -> tuple[Callable[[T, Any], T], ...]:
    """The forward, reflected and in-place forms."""
    return (
        _forward(name),
        _reflected(name),
        lambda self, other: self._op(name)(self, other, out=self),
    )


class Operators:
    __slots__ = ()

    # Makes `array + buffer` come to `__radd__`, rather than treat the buffer as an object.
    __array_ufunc__ = None

    def _op(self, name: str) -> Callable[..., Self]:
        raise NotImplementedError

    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("subtract")
    __mul__, __rmul__, __imul__ = _binary("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide")
    __mod__, __rmod__, __imod__ = _binary("remainder")
    __pow__, __rpow__, __ipow__ = _binary("power")
    __matmul__, __rmatmul__, __imatmul__ = _binary("matmul")
    __and__, __rand__, __iand__ = _binary("bitwise_and")
    __or__, __ror__, __ior__ = _binary("bitwise_or")
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("left_shift")
    __rshift__, __rrshift__, __irshift__ = _binary("right_shift")

    __divmod__ = _forward("divmod")
    __rdivmod__ = _reflected("divmod")

    __lt__ = _forward("less")
    __le__ = _forward("less_equal")
    __gt__ = _forward("greater")
    __ge__ = _forward("greater_equal")
    __eq__ = _equality("equal")
    __ne__ = _equality("not_equal")
    __hash__ = object.__hash__

    __neg__ = _unary("negative")
    __pos__ = _unary("positive")
    __abs__ = _unary("absolute")
    __invert__ = _unary("invert")

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argsort = _method("argsort")
    astype = _method("astype")
    clip = _method("clip")
    conj = _method("conj")
    copy = _method("copy")
    cumprod = _method("cumprod")
    cumsum = _method("cumsum")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    nonzero = _method("nonzero")
    prod = _method("prod")
    repeat = _method("repeat")
    round = _method("round")
    std = _method("std")
    sum = _method("sum")
    take = _method("take")
    var = _method("var")

    def fill(self, value: object) -> None:
        """Set every element to `value`, in place."""
        self._op("copyto")(self, value, casting="unsafe")

    def sort(self, axis: int = -1, **options: object) -> None:
        """Sort in place, as NumPy's method does. `ops.sort` makes a sorted copy."""
        self._op("sort")(self, axis, out=self, **options)

    def _no_value(self, *args: object, **options: object) -> NoReturn:
        raise DTypeError(
            "A buffer's values may not have been computed yet, so it can't be converted. "
            "Use `await buffer.numpy()`."
        )

    __array__ = __bool__ = __float__ = __int__ = __complex__ = item = tolist = _no_value

    def __format__(self, specification: str) -> str:
        return self._no_value() if specification else str(self)
