"""Python's operators, where NumPy's are not simply the ufunc of the same meaning.

`array ** 2` is `square`, and arithmetic on scalars goes by the C library. Their last bits differ.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError
from millstream.kernels.ops import elementwise, recipes
from millstream.kernels.ops.builders import Op, op
from millstream.kernels.ops.ufuncs import infer_ufunc
from millstream.kernels.plans.cache import Plan
from millstream.kernels.signature import SCALARS
from millstream.memory.buffer import Buffer

_SHORTCUTS = {(int, -1): elementwise.reciprocal, (float, 0.5): elementwise.sqrt}


def power(x: Any, y: Any, out: Buffer | None = None) -> Buffer:
    """Where the buffer whose operator it is has axes, or may have."""
    if isinstance(x, Buffer) and type(y) in (int, float):
        dtype = x.outline().dtype if x.layout is None else x.layout.dtype
        kind = "" if dtype is None else dtype.kind
        if type(y) is int and y == 2 and kind in ("b", "f", "c"):
            return elementwise.square(x, out=out)
        if kind == "c" and (type(y), y) in _SHORTCUTS:
            return _SHORTCUTS[type(y), y](x, out=out)
    return elementwise.power(x, y, out=out)


def _of_scalars(
    usual: Op[Buffer], function: Callable[..., Any], kinds: str
) -> Callable[..., Buffer]:
    """The operator of a scalar, which differs from the op if an operand's dtype is of `kinds`."""
    ufunc = usual.ufunc
    assert ufunc is not None

    def run(*operands: Any, out: Any) -> None:
        out[...] = function(*[each[()] if type(each) is np.ndarray else each for each in operands])

    exact = op(
        lambda *operands: (operands, {}),
        lambda *specs: infer_ufunc(ufunc, *specs),
        name=f"scalar {usual.name}",
        shape=lambda *specs: (),
        can_fail=True,
    )(lambda *specs, out: Plan(run))

    exact.arity = ufunc.nin
    exact.recipe = recipes.scalar_power if ufunc is np.power else None

    def call(*operands: object, **options: object) -> Buffer:
        differs = False
        for each in operands:
            if isinstance(each, Buffer) and each.is_scalar():
                dtype = each.outline().dtype if each.layout is None else each.layout.dtype
                differs |= (
                    dtype is not None and dtype.kind in kinds and each.owner().allocator.on_host
                )
            elif function is operator.mul and isinstance(each, list | tuple):
                raise DTypeError(
                    f"A {type(each).__name__} times a scalar is repeated, which needs a value that "
                    "may not have been computed yet. Await it, or multiply np.array(items) instead."
                )
            elif type(each) not in SCALARS:
                return usual(*operands, **options)
        return (exact if differs else usual)(*operands, **options)

    return call


OF_SCALARS = {
    "_power": _of_scalars(elementwise.power, operator.pow, "fc"),
    "absolute": _of_scalars(elementwise.absolute, abs, "c"),
    "divide": _of_scalars(elementwise.divide, operator.truediv, "c"),
    "multiply": _of_scalars(elementwise.multiply, operator.mul, "c"),
}
