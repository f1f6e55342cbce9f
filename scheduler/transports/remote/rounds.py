"""Who sends to whom, so that a rank's messages grow with the logarithm of the group's size.

The seats form a ring. Whatever has to go `d` seats onwards takes one hop for each digit of `d` in
base 4, the lowest first, and all that takes the same hop shares a message. This is Bruck's
algorithm. A group of up to four needs one round, in which every rank sends straight to every other.
"""

import functools
from typing import NamedTuple

RADIX = 4


class Hop(NamedTuple):
    """One message from each seat, to the one that is `length` further on."""

    length: int
    # Where all get everything: it has the pieces of this many seats, from the sender's backwards.
    reach: int
    # Where each piece has one receiver: the whole distances of the pieces that it has.
    distances: tuple[int, ...]


class Round(NamedTuple):
    """Hops that can go at once, when those of the rounds before have arrived."""

    stride: int  # The place of its digit: 1, 4, 16 and so on.
    hops: tuple[Hop, ...]


@functools.cache
def rounds(size: int) -> tuple[Round, ...]:
    found, stride = [], 1
    while stride < size:
        hops = []
        for length in range(stride, min(stride * RADIX, size), stride):
            distances = (each for each in range(size) if each // stride % RADIX == length // stride)
            hops.append(Hop(length, min(stride, size - length), tuple(distances)))
        found.append(Round(stride, tuple(hops)))
        stride *= RADIX
    return tuple(found)
