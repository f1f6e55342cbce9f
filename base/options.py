"""Checks of the options that callers pass."""

import numbers
import operator
from typing import SupportsIndex

from millstream.base.errors import UsageError


def at_least(minimum: int, name: str, value: object) -> int:
    """`value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        number = operator.index(value)
        if number >= minimum:
            return number
    raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def seconds(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0:
        return float(value)
    raise UsageError(f"{name} must be a number of seconds, zero or more, not {value!r}.")
