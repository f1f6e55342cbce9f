"""What the tests share: the conformance decorator, and ways to control order without sleeping."""

from support.control import Blocker, Hold, background, checkpoint, eventually
from support.growth import assert_linear
from support.settings import LOOPS, assert_nothing_left, conformance, on_each_loop

__all__ = [
    "LOOPS",
    "Blocker",
    "Hold",
    "assert_linear",
    "assert_nothing_left",
    "background",
    "checkpoint",
    "conformance",
    "eventually",
    "on_each_loop",
]
