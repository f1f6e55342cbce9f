"""Steps that are alike, and so can be compared with each other."""

import collections
import math
import re
import statistics
from collections.abc import Sequence

import numpy as np

from millstream.tracing.analysis.results import SeriesSummary, StepSummary
from millstream.tracing.model.columns import NO_TIME, Column, Mask, Numbering, lookup, previous
from millstream.tracing.model.timeline import StepRange

# A UUID, an id in hexadecimal, or digits.
_NUMBER = re.compile(
    r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b(?:0x)?(?=[a-f]*\d)[0-9a-f]{6,}\b|#?\d+",
    re.IGNORECASE,
)
_LAST_WORD = re.compile(r"(?<=[ /:=])[^ /:=]+$")


def find_series(steps: Sequence[StepRange]) -> tuple[list[str], Column]:
    """The names of the series, and each step's.

    A series is a rank's steps whose names differ only in their numbers, or else only in their last
    words. If that leaves every step alone, they are all one series.
    """
    keys = [(step.rank, _NUMBER.sub("#", step.name)) for step in steps]
    counts = collections.Counter(keys)
    keys = [key if counts[key] > 1 else (key[0], _LAST_WORD.sub("*", key[1])) for key in keys]
    with_alike = {rank for (rank, _), count in collections.Counter(keys).items() if count > 1}
    numbers = Numbering[tuple[int, str]]()
    series = numbers.column(key if key[0] in with_alike else (key[0], "all steps") for key in keys)
    return [name for _, name in numbers], series


def mostly(series: Column, holds: Mask) -> Mask:
    """For each step, whether something holds for at least half of the steps in its series."""
    for_series: Mask = 2 * np.bincount(series, holds) >= np.bincount(series)
    return for_series[series]


def overlapping(series: Column, opened: Column, closed: Column) -> Mask:
    """For each step, whether its series ever has two spans open at once, as a service does."""
    overlaps = opened < lookup(closed, previous(series, opened), NO_TIME)
    return np.isin(series, series[overlaps])


def describe_series(name: str, steps: Sequence[StepSummary]) -> SeriesSummary | None:
    """None if there is nothing to compare.

    A step that is only partly in the trace counts once that part is longer than most whole steps.
    """
    whole = [step.pace_us for step in steps if not step.partial]
    least = statistics.median_low(whole) if whole else -1
    counted = [step for step in steps if not step.partial or step.pace_us > least]
    if len(counted) < 2:
        return None
    counted.sort(key=lambda step: step.pace_us)
    typical = counted[(len(counted) - 1) // 2]
    slowest = next(step for step in counted if step.pace_us == counted[-1].pace_us)
    return SeriesSummary(
        name=name,
        count=len(counted),
        median_us=typical.pace_us,
        p99_us=counted[math.ceil(0.99 * len(counted)) - 1].pace_us,
        max_us=slowest.pace_us,
        typical=typical.id,
        slowest=slowest.id,
        steps=[step.id for step in counted],
    )
