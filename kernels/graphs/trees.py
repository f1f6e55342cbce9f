"""Nested arguments and results: lists, tuples, dicts, and records that compare by value."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from millstream.kernels.signature import Unhashable, freeze
from millstream.memory.buffer import Buffer, Writes
from millstream.streams.containers import field_names
from millstream.streams.task import Task

_ATOMS = frozenset({bool, bytes, int, str, type(None)})


def is_operand(value: Any) -> bool:
    """Whether a graph's function is to see this argument as a buffer."""
    if hasattr(type(value), "__array__"):
        return not isinstance(value, np.generic)
    return isinstance(value, Task | Writes)


def _children(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, position or field. None for a leaf."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if is_operand(value) or _has_identity(value):
        return None
    return {name: getattr(value, name) for name in field_names(value)} or None


def _has_identity(value: Any) -> bool:
    return type(value).__eq__ is object.__eq__  # type: ignore[comparison-overlap]


def leaves(value: Any) -> Iterator[Any]:
    children = _children(value)
    if children is None:
        yield value
    else:
        for child in children.values():
            yield from leaves(child)


def transform(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with `change` applied to each leaf."""
    if type(value) in (list, tuple):
        return type(value)([transform(item, change) for item in value])
    children = _children(value)
    if children is None:
        return change(value)
    changed = {key: transform(child, change) for key, child in children.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(changed.values())
    rebuilt = copy.copy(value)
    for key, child in changed.items():
        if isinstance(value, list | dict):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt


@attrs.define
class Description:
    """Splits arguments into their operands, in the order of `leaves`, and a key for the rest."""

    key: list[Any] = attrs.field(factory=list)
    operands: list[Any] = attrs.field(factory=list)
    identified: list[object] = attrs.field(factory=list)  # Those in the key by their id alone.

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS:
            self.key += (kind, value)
        elif kind is Buffer or is_operand(value):
            self.key.append(Buffer)
            self.operands.append(value)
        elif kind is tuple or kind is list:
            self.key += (kind, len(value))
            for item in value:
                self.add(item)
        elif (children := _children(value)) is not None:
            self.key += (kind, len(children))
            for name, child in children.items():
                self.key.append(name if type(name) is str else freeze(name))
                self.add(child)
        elif _has_identity(value):
            self.identify(value)
        else:
            try:
                self.key.append(freeze(value))
            except Unhashable:
                self.identify(value)

    def identify(self, value: object) -> None:
        self.key += (id, id(value))
        self.identified.append(value)
