"""The error function, in whole-array passes. NumPy has none."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

# With t = 1 / x**2, artanh(erf(x)) / x is c + a/(t + b + a/(t + b + a/(t + b))) to within single
# precision. Every term is positive, so nothing cancels. tests/kernels/ops/fit_erf.py derives them.
CONSTANT = 1.12837917
LEVELS = ((0.102772512, 0.00203271236), (0.00574743214, 0.104560539), (0.0123683723, 0.0502993434))

_STEPS_PER_UNIT = 256
_DEGREE = 5
_LIMIT = 6  # Beyond it, erf is 1 in double precision.


def artanh_erf(factor: float, stretch: float) -> Callable[[Any, Any, Any], None]:
    """A step `(x, out, spare)` for `factor * artanh(erf(stretch * x))`, in single precision.

    The scales go into the constants, and so cost no pass. `out` must not be `x`.
    """
    scale = factor * stretch
    (first, first_shift), *inner = LEVELS
    # Arrays, because a ufunc converts a Python scalar again on each call.
    single = functools.partial(np.array, dtype=np.float32)
    levels = [(single(a), single(b)) for a, b in (*reversed(inner), (first * scale, first_shift))]
    unit, constant = single(stretch**-2), single(CONSTANT * scale)

    def step(x: Any, out: Any, t: Any) -> None:
        np.divide(unit, np.multiply(x, x, t), t)
        for depth, (numerator, shift) in enumerate(levels):
            np.add(np.add(out, t, out) if depth else t, shift, out)
            np.divide(numerator, out, out)
        out += constant
        out *= x

    return step


@functools.cache
def _taylor_table() -> Any:
    """Row `k` holds the coefficient of degree `k` about each point of a grid over [0, 6]."""
    grid = np.arange(_LIMIT * _STEPS_PER_UNIT + 1) / _STEPS_PER_UNIT
    rows = [np.array([math.erf(x) for x in grid]), 2 / math.sqrt(math.pi) * np.exp(-(grid**2))]
    for k in range(_DEGREE - 1):  # From y'' = -2 x y', which erf satisfies.
        rows.append(-2 * (grid * (k + 1) * rows[k + 1] + k * rows[k]) / ((k + 1) * (k + 2)))
    return np.array([row / _STEPS_PER_UNIT**k for k, row in enumerate(rows)])


def erf_double(x: Any, out: Any, offset: Any, total: Any, term: Any, nearest: Any) -> None:
    """By the Taylor series about the nearest point of a grid. The last four are scratch."""
    table = _taylor_table()
    nearest = nearest.view(np.int64)
    np.absolute(x, offset)
    np.minimum(offset, _LIMIT, out=offset)
    offset *= _STEPS_PER_UNIT
    np.rint(offset, term)
    offset -= term
    np.copyto(nearest, term, "unsafe")
    # Clipping gives NaN a row too, and its offset carries it into the result.
    table[-1].take(nearest, None, total, "clip")
    for row in table[-2::-1]:
        total *= offset
        total += row.take(nearest, None, term, "clip")
    np.copysign(total, x, out)
