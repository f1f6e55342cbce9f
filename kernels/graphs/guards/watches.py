"""How things were when a recording began, in a form that is quick to compare with how they are.

What is expected of a value is an `Expected`, or else the very value: a constant, or an object that
takes no weak reference. No container is held, so a recording keeps none of the program's alive.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.kernels.graphs.guards.trust import is_constant

MISSING = object()
"""The value of a name that has none."""


class Expected:
    def holds(self, value: Any) -> bool:
        raise NotImplementedError

    def change(self, value: Any, path: str) -> str:
        """In words, given that it doesn't hold."""
        return f"{path} has changed"


def matches(expected: Any, value: Any) -> bool:
    if value is expected:
        return True
    if isinstance(expected, Expected):
        known: Expected = expected
        return known.holds(value)
    if type(value) is not type(expected) or not is_constant(value):
        return False
    if isinstance(value, np.generic):
        return bool(value.dtype == expected.dtype and value.tobytes() == expected.tobytes())
    # The text tells 0.0 from -0.0, and finds NaN the same as itself.
    if type(value) in (float, complex):
        return repr(value) == repr(expected)
    return bool(value == expected)


class Same(Expected):
    """That very object. What is inside it has watches of its own."""

    def __init__(self, reference: "weakref.ref[Any]") -> None:
        self.reference = reference

    def holds(self, value: Any) -> bool:
        return value is not None and self.reference() is value


class Items(Expected):
    """An object of this class, of which `read` lists these items. A sequence needs no `read`."""

    def __init__(
        self, kind: type, read: Callable[[Any], Any] | None, items: list[Any], address: int = 0
    ) -> None:
        self._address = address  # Its id, if no other will do.
        self._kind = kind
        self._read = read
        self._items = items

    def holds(self, value: Any) -> bool:
        if type(value) is not self._kind or (self._address and id(value) != self._address):
            return False
        found: Any = value if self._read is None else self._read(value)
        if len(found) != len(self._items):
            return False
        for position in range(len(self._items)):
            if not matches(self._items[position], found[position]):
                return False
        return True


class Entries(Expected):
    """The plain dict with this id, with these keys and values in turn."""

    def __init__(self, items: list[Any], address: int) -> None:
        self._address = address
        self._items = items

    def holds(self, value: Any) -> bool:
        if (
            type(value) is not dict
            or id(value) != self._address
            or 2 * len(value) != len(self._items)
        ):
            return False
        found: dict[Any, Any] = value
        position = 0
        for key, item in found.items():
            if not (
                matches(self._items[position], key) and matches(self._items[position + 1], item)
            ):
                return False
            position += 2
        return True


class Names(Expected):
    """Some names of a namespace, which is the attribute `space` of an object of this class.

    With no `space`, they are attributes of the object itself.
    """

    def __init__(self, kind: type, space: str | None, *, bare: bool = False) -> None:
        self._kind = kind
        self._space = space
        self._bare = bare  # Whether the names stand by themselves in code, as globals do.
        self._names: list[str] = []
        self._values: list[Any] = []
        self.absent: frozenset[str] | None = frozenset()  # None for all the other names.

    def add(self, name: str, expected: Any) -> None:
        self._names.append(name)
        self._values.append(expected)

    def holds(self, value: Any) -> bool:
        if type(value) is not self._kind:
            return False
        count = len(self._names)
        if self._space is None:
            for position in range(count):
                found = getattr(value, self._names[position], MISSING)
                if not matches(self._values[position], found):
                    return False
            return True
        space = getattr(value, self._space)
        for position in range(count):
            if not matches(self._values[position], _look_up(space, self._names[position])):
                return False
        if self.absent is None:
            return len(space) == count
        if self.absent and len(space) != count:
            for name in space:
                if name in self.absent:
                    return False
        return True

    def change(self, value: Any, path: str) -> str:
        space = None if self._space is None else getattr(value, self._space, {})
        for name, expected in zip(self._names, self._values, strict=True):
            found = getattr(value, name, MISSING) if space is None else space.get(name, MISSING)
            if not matches(expected, found):
                own = name if self._bare else f"{path}.{name}"
                if {type(expected), type(found)} <= {bool, int, float, type(None)}:
                    return f"{own} was {expected!r}, and is {found!r}"
                return f"{own} has changed"
        return f"{path} has changed"


def _look_up(space: Any, name: str) -> Any:
    if type(space) is dict:  # Compiled, this is far quicker than a method's call.
        plain: dict[str, Any] = space
        return plain.get(name, MISSING)
    return space.get(name, MISSING)


class Cells(Expected):
    """The variables of a function's closure."""

    def __init__(self, names: tuple[str, ...], values: list[Any]) -> None:
        self._names = names
        self._values = values

    def holds(self, value: Any) -> bool:
        cells = value.__closure__
        for position in range(len(self._values)):
            if not matches(self._values[position], contents_of(cells[position])):
                return False
        return True

    def change(self, value: Any, path: str) -> str:
        for name, expected, cell in zip(self._names, self._values, value.__closure__, strict=True):
            if not matches(expected, contents_of(cell)):
                return f"{name} has changed"
        return f"{path} has changed"


def contents_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class State(Expected):
    """An object of which `read` gives a value that equals the one that it gives now."""

    def __init__(self, read: Callable[[Any], object], value: Any) -> None:
        self._read = read
        self._saved = read(value)

    def holds(self, value: Any) -> bool:
        return bool(self._read(value) == self._saved)


class Bytes(Expected):
    """An array with this layout and these bytes."""

    def __init__(self, array: Any) -> None:
        self._dtype, self._shape, self._strides = array.dtype, array.shape, array.strides
        self.data = _in_order(array).tobytes()

    def holds(self, value: Any) -> bool:
        if value.shape != self._shape or value.strides != self._strides:
            return False
        # This compares the two where they lie. Equality would need a copy of the array.
        return bool(value.dtype == self._dtype) and self.data.startswith(_in_order(value))


def _in_order(array: Any) -> Any:
    """A contiguous array of its elements, which is no copy unless they have gaps."""
    if type(array) is np.ndarray and array.flags.c_contiguous:
        return array
    return np.asarray(array).ravel("K")


class Guards:
    """All that one recording depends on, beside the call's arguments."""

    def __init__(self) -> None:
        self._holders: list[Any] = []  # Each is a `Same`, or the object itself.
        self._expected: list[Expected] = []
        self._paths: list[str] = []
        self.arrays: list[Bytes] = []

    def add(self, holder: Any, expected: Expected, path: str) -> None:
        self._holders.append(holder)
        self._expected.append(expected)
        self._paths.append(path)

    def hold(self) -> bool:
        return self._first_change() < 0

    def change(self) -> str:
        """What has changed, in words. Empty if nothing has."""
        position = self._first_change()
        if position < 0:
            return ""
        holder, path = _target(self._holders[position]), self._paths[position]
        return (
            f"{path} has gone" if holder is None else self._expected[position].change(holder, path)
        )

    def _first_change(self) -> int:
        for position in range(len(self._holders)):
            holder = _target(self._holders[position])
            expected: Expected = self._expected[position]
            if holder is None or not expected.holds(holder):
                return position
        return -1


def _target(holder: Any) -> Any:
    if type(holder) is Same:
        same: Same = holder
        return same.reference()
    return holder
