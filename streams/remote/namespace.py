"""The main script's globals, as a worker keeps them in its own `__main__`."""

import pickle
import sys
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from millstream.streams.remote.pickles import Pickler

ABSENT = NotImplemented
"""The value of a global that the script lacks."""

Parts: TypeAlias = Mapping[int, object]
"""The mutable objects in a value, by their places in its pickle. A later global may share one."""

Address: TypeAlias = tuple[str, str, int]
"""A part's global, its attribute if that global is a class, and its place."""

_definitions: dict[str, object] = {}  # As they were sent, whatever a call has assigned since.
_parts: dict[str, dict[str, Parts]] = {}


class Assignment(NamedTuple):
    """Loading its pickle sets a global."""

    name: str
    value: object
    has_changed: bool
    parts: Mapping[str, Parts | None]  # None for an attribute that the worker is to keep.

    def __reduce__(self) -> tuple[Any, ...]:
        return _assign, tuple(self)


def _assign(name: str, value: object, has_changed: bool, parts: dict[str, Parts | None]) -> None:
    namespace = vars(sys.modules["__main__"])
    _parts[name] = {
        attribute: _parts[name][attribute] if each is None else each
        for attribute, each in parts.items()
    }
    if callable(value) or type(value) is object:
        _definitions[name] = value
    if value is ABSENT:
        namespace.pop(name, None)
    elif name.isidentifier() and (has_changed or name not in namespace):
        namespace[name] = value


class AssignmentUnpickler(pickle.Unpickler):
    def persistent_load(self, address: Address) -> object:
        name, attribute, place = address
        return _parts[name][attribute][place]


class ReplyPickler(Pickler):
    """A sentinel of the script's goes back as the parent's own."""

    def reducer_override(self, value: Any) -> Any:
        for name, each in _definitions.items() if type(value) is object else ():
            if each is value:
                return _global, (name,)
        return super().reducer_override(value)


# What the parent's pickles refer to.


def defined(name: str) -> Any:
    return _definitions[name]


def method_of(name: str, method: str) -> object:
    return getattr(_global(name), method)


def new_function(code: CodeType, *rest: Any) -> FunctionType:
    return FunctionType(code, vars(sys.modules["__main__"]), *rest)


def _global(name: str) -> object:
    return vars(sys.modules["__main__"])[name]
