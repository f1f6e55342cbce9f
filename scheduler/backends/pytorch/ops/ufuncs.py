"""The table of ufuncs, with the dtypes in which PyTorch's function gives NumPy's results."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from millstream.kernels import ops
from millstream.kernels.ops.ufuncs import loop_dtypes
from millstream.memory.spec import DType, Spec
from millstream.scheduler.backends.pytorch.ops.builders import (
    Run,
    all_in,
    implements,
    is_scalar,
    settle,
)
from millstream.scheduler.backends.pytorch.ops.elementwise import in_place, pointwise


@attrs.frozen
class Way:
    kinds: str  # See `family`.
    function: Callable[..., Any]
    takes_number: bool = False

    @property
    def takes_out(self) -> bool:
        return isinstance(self.function, type(torch.add))


def _awkward(divisor: Any) -> Any:
    """Where PyTorch would raise, or the processor trap, as it does for the least int over -1."""
    return (divisor == 0) | (divisor == -1) if divisor.is_signed() else divisor == 0


def _floor_divide(x: Any, y: Any) -> Any:
    awkward = _awkward(y)
    return torch.where(awkward, x * y, torch.floor_divide(x, y.masked_fill(awkward, 1)))


def _remainder(x: Any, y: Any) -> Any:
    return torch.remainder(x, y.masked_fill(_awkward(y), 1))


def _fmod(x: Any, y: Any) -> Any:
    return torch.fmod(x, y.masked_fill(_awkward(y), 1))


def _exact_fmod(x: Any, y: Any) -> Any:
    """PyTorch's vector code gives NaN if `x / y` overflows, which double precision puts off."""
    return torch.fmod(x.double(), y.double()).to(x.dtype)


def _float_remainder(x: Any, y: Any) -> Any:
    rest = _exact_fmod(x, y)
    rest = torch.where((rest < 0) != (y < 0), torch.where(rest == 0, rest, rest + y), rest)
    return torch.copysign(rest, y)


def _float_floor_divide(x: Any, y: Any) -> Any:
    if x.dtype.itemsize == 2:
        x, y = x.float(), y.float()
    rest = _exact_fmod(x, y)
    whole = (x - rest) / y - ((rest != 0) & ((rest < 0) != (y < 0))).to(x.dtype)
    whole = whole.floor() + (whole - whole.floor() > 0.5).to(x.dtype)
    return torch.where(y == 0, x / y, torch.copysign(whole, x / y))


def _power(x: Any, y: Any) -> Any:
    has_negative = (y < 0).any()
    settle(y.device)
    if has_negative:
        raise ValueError("Integers to negative integer powers are not allowed.")
    return torch.pow(x, y)


def _or_nan(function: Callable[..., object]) -> Callable[..., Any]:
    """For functions in which PyTorch counts NaN as a number."""
    return lambda x, *others: torch.where(x.isnan(), x, function(x, *others))


def _modf(x: Any) -> Any:
    whole = x.trunc()
    return torch.copysign((x - whole).masked_fill(x.isinf(), 0), x), whole


def _cbrt(x: Any) -> Any:
    return torch.copysign(x.double().abs().pow(1 / 3), x.double())


def _same(x: Any) -> Any:
    return x.clone()


def _floats(**functions: Callable[..., object]) -> dict[str, list[Way]]:
    return {name: [Way("f", function)] for name, function in functions.items()}


_COMPARISONS = {
    "equal": [Way("biuUfc", torch.eq, True)],
    "not_equal": [Way("biuUfc", torch.ne, True)],
    "less": [Way("biuf", torch.lt, True)],
    "less_equal": [Way("biuf", torch.le, True)],
    "greater": [Way("biuf", torch.gt, True)],
    "greater_equal": [Way("biuf", torch.ge, True)],
}
_SAME_NAME = "sqrt exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 hypot copysign sin cos \
tan sinh cosh tanh arcsin arccos arctan arctan2 arcsinh arccosh arctanh nextafter signbit"

WAYS: dict[str, list[Way]] = {
    **_COMPARISONS,
    **_floats(**{name: getattr(torch, name) for name in _SAME_NAME.split()}),
    **_floats(fabs=torch.abs, rint=torch.round, float_power=torch.pow, modf=_modf, cbrt=_cbrt),
    **_floats(frexp=lambda x: tuple(torch.frexp(x)), heaviside=_or_nan(torch.heaviside)),
    **_floats(deg2rad=torch.deg2rad, radians=torch.deg2rad),
    **_floats(rad2deg=torch.rad2deg, degrees=torch.rad2deg),
    "add": [Way("iuUf", torch.add, True), Way("c", torch.add), Way("b", torch.logical_or)],
    "subtract": [Way("iuUf", torch.sub, True), Way("c", torch.sub)],
    "multiply": [Way("iuUfc", torch.mul, True), Way("b", torch.logical_and)],
    # Given a number, a GPU would multiply by its reciprocal, which rounds differently.
    "divide": [Way("fc", torch.div)],
    "floor_divide": [Way("iu", _floor_divide), Way("f", _float_floor_divide)],
    "remainder": [Way("iu", _remainder), Way("f", _float_remainder)],
    "fmod": [Way("iu", _fmod), Way("f", _exact_fmod)],
    "divmod": [
        Way("iu", lambda x, y: (_floor_divide(x, y), _remainder(x, y))),
        Way("f", lambda x, y: (_float_floor_divide(x, y), _float_remainder(x, y))),
    ],
    "power": [Way("iu", _power), Way("f", torch.pow)],
    "negative": [Way("iuUfc", torch.neg)],
    "positive": [Way("iuUfc", _same)],
    "absolute": [Way("if", torch.abs), Way("buU", _same), Way("c", lambda x: x.abs())],
    "sign": [Way("iu", torch.sign), Way("f", _or_nan(torch.sign))],
    "conjugate": [Way("iuUf", _same), Way("c", torch.conj_physical)],
    "reciprocal": [Way("f", torch.reciprocal)],
    "square": [Way("iuUfc", lambda x: x * x)],
    "maximum": [Way("biuf", torch.maximum)],
    "minimum": [Way("biuf", torch.minimum)],
    "fmax": [Way("biuf", torch.fmax)],
    "fmin": [Way("biuf", torch.fmin)],
    "floor": [Way("f", torch.floor), Way("biuU", _same)],
    "ceil": [Way("f", torch.ceil), Way("biuU", _same)],
    "trunc": [Way("f", torch.trunc), Way("biuU", _same)],
    "isfinite": [Way("biuUfc", lambda x: x.isfinite())],
    "isinf": [Way("biuUfc", lambda x: x.isinf())],
    "isnan": [Way("biuUfc", lambda x: x.isnan())],
    "logical_and": [Way("biuUf", torch.logical_and)],
    "logical_or": [Way("biuUf", torch.logical_or)],
    "logical_xor": [Way("biuUf", torch.logical_xor)],
    "logical_not": [Way("biuUf", torch.logical_not)],
    "bitwise_and": [Way("biuU", torch.bitwise_and)],
    "bitwise_or": [Way("biuU", torch.bitwise_or)],
    "bitwise_xor": [Way("biuU", torch.bitwise_xor)],
    "invert": [Way("biuU", torch.bitwise_not)],
    "left_shift": [Way("iuU", torch.bitwise_left_shift)],
    "right_shift": [Way("iu", torch.bitwise_right_shift)],
}


def _plan(ufunc: np.ufunc, *specs: Spec, out: Any, dtype: DType | None = None) -> Run | None:
    dtypes = loop_dtypes(ufunc, specs, dtype)[: ufunc.nin]
    way = next((way for way in WAYS[ufunc.__name__] if all_in(way.kinds, dtypes)), None)
    if way is None or len(set(dtypes)) > 1:
        return None
    if way.function is _power and specs[1].weak:  # Its sign has been checked at submit.
        way = Way(way.kinds, torch.pow)
    if not way.takes_out:
        return pointwise(way.function, *dtypes)
    takes_number = way.takes_number and dtypes[0].kind != "b" and not is_scalar(specs[0])
    run = in_place(way.function, specs, dtypes, out, takes_number=takes_number)
    if ufunc.__name__ in _COMPARISONS and dtypes[0].kind in "iu":
        return _for_any_int(ufunc, run, dtypes[0]) if any(spec.weak for spec in specs) else run
    return run


def _for_any_int(ufunc: np.ufunc, run: Run, dtype: DType) -> Run:
    """A comparison with a Python int that the dtype can't hold has one answer for all elements."""
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max

    def compare(*operands: Any, out: Any) -> None:
        if any(type(each) is int and not least <= each <= most for each in operands):
            samples = [each if type(each) is int else dtype.type(0) for each in operands]
            out.fill_(bool(ufunc(*samples)))
        else:
            run(*operands, out=out)

    return compare


for _name in WAYS:
    implements(getattr(ops, _name))(functools.partial(_plan, getattr(np, _name)))
