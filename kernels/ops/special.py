"""The error function, in whole-array passes. NumPy has none."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_STEPS_PER_UNIT = 256
_DEGREE = 5
_LIMIT = 6  # Beyond it, erf is 1 in double precision.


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


def polynomial(x: Any, coefficients: Sequence[Any], out: Any) -> None:
    """Horner's rule. The coefficient of the highest degree comes first."""
    np.multiply(x, coefficients[0], out)
    for coefficient in coefficients[1:-1]:
        out += coefficient
        out *= x
    out += coefficients[-1]
