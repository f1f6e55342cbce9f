"""Replacing things inside the lists, tuples, dicts and records that a function takes or returns."""

import collections
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np

from millstream.memory.allocator import HostArray

ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None)})
# How far a result is searched through objects that declare no fields, and may lead anywhere.
_MOST_OBJECTS_DEEP = 3


def substitute(value: Any, replace: Callable[[Any], Any], seen: dict[int, Any]) -> Any:
    """`value` with `replace` applied to all within its lists, tuples and dicts.

    A container in which nothing changes is the same object, so the function can still change it.
    """
    if type(value) in ATOMS:
        return value
    if not isinstance(value, list | tuple | dict):
        return replace(value)
    items = value.values() if isinstance(value, dict) else value
    if ATOMS.issuperset(map(type, items)):
        return value
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = value
    old = list(items)
    new = [substitute(item, replace, seen) for item in old]
    if any(before is not after for before, after in zip(old, new, strict=True)):
        seen[id(value)] = _rebuild(value, new)
    return seen[id(value)]


def _rebuild(container: Any, items: list[Any]) -> Any:
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(items)
    rebuilt = copy.copy(container)
    for key, item in zip(
        container if isinstance(container, dict) else range(len(items)), items, strict=True
    ):
        rebuilt[key] = item
    return rebuilt


def detach(result: object, arrays: Iterable[HostArray]) -> object:
    """`result`, with a copy in place of each array in it that shares memory with `arrays`."""
    seen: dict[int, Any] = {}
    replaced = []  # Kept, so that nothing else gets an id that has been seen.

    def replace(value: Any, depth: int = 0) -> Any:
        if isinstance(value, np.ndarray | np.void | memoryview):
            if any(np.may_share_memory(value, array) for array in arrays):
                return np.array(value).data if isinstance(value, memoryview) else value.copy()
        elif id(value) not in seen:
            seen[id(value)] = value
            names = field_names(value)
            if not names and depth < _MOST_OBJECTS_DEEP:
                names, depth = _attribute_names(value), depth + 1
            deeper = functools.partial(replace, depth=depth)
            if isinstance(value, collections.deque):
                for position, item in enumerate(list(value)):
                    if (own := substitute(item, deeper, seen)) is not item:
                        value[position] = own
            for name in names:
                field = getattr(value, name, None)
                if (own := substitute(field, deeper, seen)) is not field:
                    replaced.append(field)
                    object.__setattr__(value, name, own)
        return value

    return substitute(result, replace, seen)


def _attribute_names(value: Any) -> list[str]:
    """Of a user's object. A buffer's own array, for one, must stay where it is."""
    kind = type(value)
    if isinstance(value, type | types.ModuleType) or kind.__module__.startswith("millstream."):
        return []
    slots = [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    ]
    return [*slots, *(vars(value) if kind.__dictoffset__ else ())]


def field_names(value: Any) -> list[str]:
    if isinstance(value, type):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if attrs.has(type(value)):
        return [field.name for field in attrs.fields(type(value))]
    return list(vars(value)) if isinstance(value, types.SimpleNamespace) else []
