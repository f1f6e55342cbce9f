"""How things were when a recording began, in a form that is quick to compare with how they are.

What is expected of a value is an `Expected`, or else the very value: a constant, or an object that
takes no weak reference. No container is held, so a recording keeps none of the program's alive.
"""

import weakref
from collections.abc import Callable
from typing import Any

MISSING: object
"""The value of a name that has none."""

class Expected:
    def holds(self, value: Any) -> bool: ...
    def change(self, value: Any, path: str) -> str:
        """In words, given that it doesn't hold."""

def matches(expected: Any, value: Any) -> bool: ...

class Same(Expected):
    """That very object. What is inside it has watches of its own."""

    reference: weakref.ref[Any]
    def __init__(self, reference: weakref.ref[Any]) -> None: ...

class Items(Expected):
    """An object of this class, of which `read` lists these items. A sequence needs no `read`.

    `address` is its id, if no other object will do.
    """

    def __init__(
        self, kind: type, read: Callable[[Any], Any] | None, items: list[Any], address: int = 0
    ) -> None: ...

class Entries(Expected):
    """The plain dict with this id, with these keys and values in turn."""

    def __init__(self, items: list[Any], address: int) -> None: ...

class Names(Expected):
    """Some names of a namespace, which is the attribute `space` of an object of this class.

    With no `space`, they are attributes of the object itself. They are `bare` if they stand by
    themselves in code, as globals do.
    """

    absent: frozenset[str] | None  # The names that it must not have. None for all the others.
    def __init__(self, kind: type, space: str | None, *, bare: bool = False) -> None: ...
    def add(self, name: str, expected: Any) -> None: ...

class Cells(Expected):
    """The variables of a function's closure."""

    def __init__(self, names: tuple[str, ...], values: list[Any]) -> None: ...

def contents_of(cell: Any) -> Any: ...

class State(Expected):
    """An object of which `read` gives a value that equals the one that it gives now."""

    def __init__(self, read: Callable[[Any], object], value: Any) -> None: ...

class Bytes(Expected):
    """An array with this layout and these bytes."""

    data: bytes
    def __init__(self, array: Any) -> None: ...

class Guards:
    """All that one recording depends on, beside the call's arguments."""

    arrays: list[Bytes]
    def __init__(self) -> None: ...
    def add(self, holder: Any, expected: Expected, path: str) -> None: ...
    def hold(self) -> bool: ...
    def change(self) -> str:
        """What has changed, in words. Empty if nothing has."""
