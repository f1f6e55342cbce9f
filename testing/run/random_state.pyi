"""Copies the state of a `random.Random` whole.

Its own `getstate` and `setstate` make an int of each of 624 words, which takes a sixth of a
short run.
"""

from random import Random

def get_state(generator: Random) -> object: ...
def set_state(generator: Random, state: object) -> None:
    """The state must be one that `get_state` has returned."""
