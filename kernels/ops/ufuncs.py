"""Any ufunc as a kernel."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.kernels.loops.lookup import MISSTRIDING
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, Op, op
from millstream.kernels.plans.cache import Plan
from millstream.memory.spec import DType, Shape, Spec

_WEAK: dict[str, type] = {"i": int, "f": float, "c": complex}
# These answer for any Python int, even one that the other operand's dtype can't hold.
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_SLOW = (np.gcd, np.lcm)  # Dozens of divisions for each element: too long to hold up the loop.


def from_ufunc(ufunc: np.ufunc, *, name: str | None = None) -> Op[Any]:
    """A kernel with the ufunc's results, dtypes and broadcasting. It takes `dtype=` and `out=`."""
    if not isinstance(ufunc, np.ufunc):
        raise DTypeError(f"from_ufunc() takes a ufunc, not {ufunc!r}. For that, use ms.kernel().")
    elementwise = ufunc.signature is None
    is_numpys = getattr(np, ufunc.__name__, None) is ufunc  # Another's may do anything.

    def plan(*specs: Spec, out: object, dtype: DType | None = None) -> Plan:
        run: Any = ufunc if dtype is None else functools.partial(ufunc, dtype=dtype)
        if ufunc in MISSTRIDING:
            run = functools.partial(_without_gaps, run)
        if ufunc in _COMPARISONS:
            return Plan(run)
        dtypes = loop_dtypes(ufunc, specs, dtype)
        check = rules.range_check(*zip(specs, dtypes, strict=False))
        if ufunc is np.power and check is not None and specs[1].weak:
            check = functools.partial(_check_power, check)
        return Plan(run, check=check)

    plan.__doc__ = f"`{ufunc.__name__}`, with the arguments and results of the ufunc."
    infer = functools.partial(infer_ufunc, ufunc)
    made = op(
        ufunc_arguments(ufunc),
        infer,
        name=name or ufunc.__name__,
        arity=ufunc.nin,
        outputs=ufunc.nout if ufunc.nout > 1 else None,
        elementwise=elementwise,
        shape=_broadcast if elementwise else infer,
        model=ufunc if is_numpys and not elementwise else None,
        casting="same_kind",
        # Another library's special function may take any time over a thousand elements.
        inline=elementwise and is_numpys and ufunc not in _SLOW,
    )(plan)
    made.ufunc = ufunc if elementwise else None
    made.pure = is_numpys
    made.can_fail = ufunc is np.power  # For integers, with a negative exponent.
    return made


def _broadcast(*specs: Spec, dtype: DType | None = None) -> Shape:
    return rules.broadcast(*[spec.shape for spec in specs])


def _without_gaps(ufunc: Callable[..., Any], x: object, *, out: Any) -> None:
    if out.flags.c_contiguous and np.asarray(x).flags.c_contiguous:
        ufunc(x, out=out)
    else:
        out[...] = ufunc(x)


def _check_power(check_range: Callable[..., None], base: object, exponent: int) -> None:
    check_range(base, exponent)
    if exponent < 0:
        raise UsageError(f"Integers have no negative powers. Use {float(exponent)} instead.")


def ufunc_arguments(ufunc: np.ufunc) -> Callable[..., Call]:
    def arguments(*operands: object, dtype: object = None, where: object = True) -> Call:
        if len(operands) not in (ufunc.nin, ufunc.nargs):
            raise DTypeError(
                f"{ufunc.__name__!r} takes {ufunc.nin} operands by position, or {ufunc.nargs} "
                f"arguments with its outputs, but got {len(operands)}."
            )
        if where is not True:
            raise UsageError(
                f"{ufunc.__name__!r} takes no where=. Use ops.copyto(out, result, where=mask)."
            )
        attributes: dict[str, Any] = {} if dtype is None else {"dtype": rules.optional_dtype(dtype)}
        if outs := operands[ufunc.nin :]:
            attributes["out"] = outs[0] if len(outs) == 1 else outs
        return operands[: ufunc.nin], attributes

    vars(arguments)["__signature__"] = _signature(ufunc)
    return arguments


def _signature(ufunc: np.ufunc) -> inspect.Signature:
    """With the names that NumPy's documentation gives a ufunc's parameters."""
    parameter = inspect.Parameter
    names = ["x"] if ufunc.nin == 1 else [f"x{number + 1}" for number in range(ufunc.nin)]
    out_kind = parameter.POSITIONAL_OR_KEYWORD if ufunc.nout == 1 else parameter.KEYWORD_ONLY
    return inspect.Signature(
        [
            *(parameter(name, parameter.POSITIONAL_ONLY) for name in names),
            parameter("out", out_kind, default=None),
            parameter("dtype", parameter.KEYWORD_ONLY, default=None),
        ]
    )


def loop_dtypes(ufunc: np.ufunc, specs: tuple[Spec, ...], dtype: DType | None) -> tuple[DType, ...]:
    """The dtypes that NumPy computes in: the operands', then the outputs'."""
    given: list[Any] = [
        _WEAK.get(spec.dtype.kind, spec.dtype) if spec.weak else spec.dtype for spec in specs
    ]
    signature = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    options: dict[str, Any] = {} if dtype is None else {"signature": signature}
    try:
        return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), **options)
    except TypeError as error:
        raise DTypeError(f"{str(error).rstrip('.')}. Convert the operands with astype().") from None


def infer_ufunc(ufunc: np.ufunc, *specs: Spec, dtype: DType | None = None) -> Any:
    dtypes = loop_dtypes(ufunc, specs, dtype)[ufunc.nin :]
    if ufunc.signature is None:
        shapes = [rules.broadcast(*(spec.shape for spec in specs))] * ufunc.nout
    else:
        shapes = _generalized_shapes(ufunc, specs)
    results = tuple(map(Spec, shapes, dtypes))
    return results if ufunc.nout > 1 else results[0]


def _generalized_shapes(ufunc: np.ufunc, specs: tuple[Spec, ...]) -> list[tuple[int, ...]]:
    """Have the ufunc itself work out the core axes, on batches that are empty."""
    assert ufunc.signature is not None
    cores = re.findall(r"\((.*?)\)", ufunc.signature)
    batches, empties, added = [], [], []
    for spec, core in zip(specs, cores, strict=False):
        names = re.findall(r"\w+\??", core)
        shape = spec.shape
        if len(shape) < len(names):
            # An axis marked `?` may be missing, as that of a vector in a matrix product is.
            added += [name for name in names if name.endswith("?")]
            lengths = iter(shape)
            shape = tuple(1 if name.endswith("?") else next(lengths, -1) for name in names)
            if -1 in shape:
                raise ShapeError(f"{spec} has too few axes for {ufunc.signature}.")
        split = len(shape) - len(names)
        batches.append(shape[:split])
        empties.append(np.empty((0, *shape[split:]), spec.dtype))
    try:
        results = ufunc(*empties)
    except ValueError:
        raise ShapeError(f"The shapes don't fit {ufunc.signature}.") from None
    batch = rules.broadcast(*batches)
    shapes = []
    for result, core in zip(
        results if ufunc.nout > 1 else [results], cores[ufunc.nin :], strict=True
    ):
        axes = zip(re.findall(r"\w+\??", core), result.shape[1:], strict=True)
        shapes.append((*batch, *(length for name, length in axes if name not in added)))
    return shapes
