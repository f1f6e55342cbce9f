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


class Weak:
    """Stands for an object, or a method of one, for as long as something else keeps that object."""

    def __init__(self, value: Any) -> None:
        is_method = isinstance(value, types.MethodType)
        self._function = value.__func__ if is_method else None
        self._reference = weakref.ref(value.__self__ if is_method else value)

    @staticmethod
    def suits(value: object) -> bool:
        if isinstance(value, types.MethodType):
            return bool(type(value.__self__).__weakrefoffset__)
        kind: Any = type(value)
        by_identity = kind.__eq__ is object.__eq__ and not isinstance(value, type)
        return by_identity and bool(kind.__weakrefoffset__)

    def get(self) -> Any:
        value = self._reference()
        return value if self._function is None else types.MethodType(self._function, value)
