"""Holding the program's objects weakly, so that a cache's entry goes when one of them does."""

import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any


class Tie:
    """Calls `drop`, on any thread, once one of the objects has gone. The entry must hold this.

    An object that takes no weak reference, such as a random generator, is held until the entry
    goes. Either way, no other object can take the id of one of them while the entry lasts.
    """

    def __init__(self, objects: Sequence[object], drop: Callable[[], None]) -> None:
        self._held = [each for each in objects if not type(each).__weakrefoffset__]
        self.references = tuple(
            weakref.ref(each, lambda _: drop()) for each in objects if type(each).__weakrefoffset__
        )


def weakly(value: Any) -> Callable[[], Any]:
    """What gives the value for as long as something else keeps it, or keeps a method's object."""
    if isinstance(value, types.MethodType) and type(value.__self__).__weakrefoffset__:
        function, owner = value.__func__, weakref.ref(value.__self__)
        return lambda: types.MethodType(function, owner())
    kind: Any = type(value)
    by_identity = kind.__eq__ is object.__eq__ and not isinstance(value, type)
    return weakref.ref(value) if by_identity and kind.__weakrefoffset__ else lambda: value
