"""A cheap bound on the bytes of a view, which tells apart columns as well as rows."""

import math
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:  # The native core, which defines it, imports this module.
    from millstream.memory.core import Layout

ENDLESS = 2**62


class Footprint(NamedTuple):
    """Bytes between `low` and `high`, and within `width` of `phase` plus a multiple of `period`.

    A column of a matrix has the length of a row as its period. With no gaps, the period is 0.
    Footprints sort so that neighbours in memory are neighbours in the order.
    """

    period: int
    phase: int
    width: int
    low: int
    high: int

    @classmethod
    def of(cls, layout: "Layout", offset: int) -> Self:
        low, width, period = offset + layout.low, layout.dtype.itemsize, 0
        for stride, length in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
            if stride <= width:
                width += stride * (length - 1)
            elif length > 1:
                period = math.gcd(period, stride)
        return cls(period, low % period if period else low, width, low, offset + layout.high)

    @classmethod
    def between(cls, low: int, high: int) -> Self:
        return cls(0, low, high - low, low, high)

    def meets(self, other: "Footprint") -> bool:
        """False only if the two share no byte."""
        if self.high <= other.low or other.high <= self.low:
            return False
        period = math.gcd(self.period, other.period)
        if not period:
            return True
        distance = (other.phase - self.phase) % period
        return distance < self.width or distance + other.width > period


EVERYTHING = Footprint.between(-ENDLESS, ENDLESS)


def union(footprints: list[Footprint]) -> Footprint:
    periods, phases, widths, lows, highs = zip(*footprints, strict=True)
    period = math.gcd(*periods)
    starts = [phase % period for phase in phases] if period else phases
    first, last = min(starts), max(map(sum, zip(starts, widths, strict=True)))
    return Footprint(period, first, last - first, min(lows), max(highs))
