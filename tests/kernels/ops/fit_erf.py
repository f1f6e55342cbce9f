"""Derives the constants of the single-precision erf. Run it to print them.

`artanh(erf(x)) / x` is smooth and even, so a ratio of two cubics in `x**2` fits it far below
single precision's rounding. The fit is weighted least squares, reweighted by its own errors
(Lawson's method) until the worst relative error of erf is as small as it can be.
"""

import math

import numpy as np

DEGREE = 3
LIMIT = 4.3  # Beyond it, erf is 1 in single precision.


def fit_ratio():
    """The numerator's and the denominator's coefficients, lowest degree first."""
    x = np.linspace(0, LIMIT, 2001)[1:]
    erf, erfc = (np.array([function(each) for each in x]) for function in (math.erf, math.erfc))
    target = np.log1p(2 * erf / erfc) / (2 * x)
    sensitivity = x * erfc * (1 + erf) / erf  # Of erf, relatively, to an error in the target.
    powers = np.vander(x**2, DEGREE + 1, increasing=True)
    system = np.hstack([powers, -target[:, None] * powers[:, 1:]])
    emphasis = divisor = np.ones_like(x)
    for _ in range(100):
        weights = sensitivity * np.sqrt(emphasis) / divisor
        solution = np.linalg.lstsq(system * weights[:, None], target * weights)[0]
        numerator, denominator = solution[: DEGREE + 1], np.r_[1, solution[DEGREE + 1 :]]
        divisor = powers @ denominator
        emphasis = emphasis * abs(powers @ numerator / divisor - target) * sensitivity
        emphasis /= emphasis.mean()
    return numerator, denominator


def continued_fraction():
    """`c` and pairs `(a, b)` with which the ratio is `c + a/(t + b + a/(t + b + ...))`.

    `t` is `1 / x**2`, in which the same coefficients run from the highest degree down.
    """
    numerator, denominator = fit_ratio()
    constant = numerator[0]
    remainder = (numerator - constant * denominator)[1:]
    levels = []
    while len(remainder):
        a, divisor = remainder[0], remainder / remainder[0]
        rest = (denominator - np.r_[divisor, 0])[1:]
        levels.append((float(a), float(rest[0])))
        denominator, remainder = divisor, (rest - rest[0] * divisor)[1:]
    return float(constant), levels


if __name__ == "__main__":
    print(continued_fraction())
