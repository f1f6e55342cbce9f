"""Finding and replacing things inside lists, tuples and dicts, however large, deep or cyclic."""

import copy
import dataclasses
import types
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

ATOMS = _ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None)})
CONTAINERS = (list, tuple, dict)
ARRAYS = (np.ndarray, memoryview, bytearray)

_CONTAINER, _SOUGHT, _ARRAY = range(3)
# Remembering every container would take most of a search. It is enough for an end, and for a
# linear cost, to remember one whenever this many items have gone by.
_STRETCH = 64


def weigh(container: Any, sought: tuple[type, ...]) -> int:
    """The bytes of the arrays within a container, or -1 if it holds an instance of `sought`."""
    roles: dict[type, int] = {}
    arrays: dict[int, int] = {}
    seen: set[int] = set()
    stack = [container]
    credit = _STRETCH
    while stack:
        container = stack.pop()
        credit -= len(container) + 1
        if credit < 0:
            if id(container) in seen:
                credit = 0
                continue
            seen.add(id(container))
            credit = _STRETCH
        if type(container) is dict:
            plain: dict[Any, Any] = container
            for item in plain.values():
                if type(item) not in _ATOMS and _is_sought(item, sought, roles, stack, arrays):
                    return -1
        else:
            for item in container.values() if isinstance(container, dict) else container:
                if type(item) not in _ATOMS and _is_sought(item, sought, roles, stack, arrays):
                    return -1
    return sum(arrays.values())


def _is_sought(
    item: Any,
    sought: tuple[type, ...],
    roles: dict[type, int],
    stack: list[Any],
    arrays: dict[int, int],
) -> bool:
    """If it isn't, a container goes on the stack, and an array is weighed."""
    kind = type(item)
    role = _CONTAINER if kind is dict or kind is list else roles.get(kind)
    if role is None:
        matches = [issubclass(kind, each) for each in (CONTAINERS, sought, ARRAYS, object)]
        role = roles[kind] = matches.index(True)
    if role is _CONTAINER:
        stack.append(item)
    elif role is _ARRAY:
        arrays[id(item)] = size_of(item)
    return role is _SOUGHT


def size_of(array: Any) -> int:
    size: int = len(array) if isinstance(array, bytearray) else array.nbytes
    return size


def substitute(value: Any, replace: Callable[[Any], Any], seen: dict[int, Any]) -> Any:
    """`value` with `replace` applied to all within its lists, tuples and dicts.

    A container in which nothing changes is the same object, so the function can still change it.
    """
    stack: list[tuple[Any, list[Any], list[Any]]] = []
    new: list[Any] = []
    container, old = None, [value]
    while True:
        while len(new) < len(old):
            item = old[len(new)]
            if type(item) in _ATOMS:
                new.append(item)
            elif not isinstance(item, CONTAINERS):
                new.append(replace(item))
            elif id(item) in seen:
                new.append(seen[id(item)])
            else:
                seen[id(item)] = item
                stack.append((container, old, new))
                container, new = item, []
                old = list(item.values() if isinstance(item, dict) else item)
        if not stack:
            return new[0]
        for position in range(len(old)):
            if old[position] is not new[position]:
                seen[id(container)] = _rebuild(container, new)
                break
        item = seen[id(container)]
        container, old, new = stack.pop()
        new.append(item)


def _rebuild(container: Any, items: list[Any]) -> Any:
    if isinstance(container, tuple):
        return _tuple_like(container, items)
    rebuilt = copy.copy(container)
    for key, item in zip(
        container if isinstance(container, dict) else range(len(items)), items, strict=True
    ):
        rebuilt[key] = item
    return rebuilt


def _tuple_like(model: tuple[Any, ...], items: list[Any]) -> Any:
    """Not by a subclass's own constructor, which may take anything."""
    kind = type(model)
    if hasattr(kind, "n_sequence_fields"):  # It is written in C, as `os.stat_result` is.
        return kind(items)
    made = tuple.__new__(kind, items)
    if kind.__dictoffset__:
        vars(made).update(vars(model))
    return made


def field_names(value: Any) -> list[str]:
    if isinstance(value, type):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if attrs.has(type(value)):
        return [field.name for field in attrs.fields(type(value))]
    return list(vars(value)) if isinstance(value, types.SimpleNamespace) else []
