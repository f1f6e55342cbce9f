"""Copying the arrays in a function's result that are views of its buffers.

Later writes to a buffer then don't show in the result. A view that this doesn't find keeps the
buffer's memory from being reused: see `Aliases` in `memory.core`.
"""

import collections
import dataclasses
import types
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from millstream.memory.allocator import HostArray, host_copy
from millstream.streams.calls.containers import CONTAINERS, rewrite

# How far a result is searched through objects that declare no fields, and may lead anywhere.
_MOST_OBJECTS_DEEP = 3


def detach(result: object, arrays: Sequence[HostArray]) -> object:
    """`result`, with a copy in place of each array in it that shares memory with `arrays`."""
    seen: dict[int, Any] = {}  # It keeps them, so that nothing else gets one of their ids.
    holders: list[tuple[Any, int]] = []
    copies: dict[int, tuple[Any, Any]] = {}
    depth = 0

    def is_shared(value: object) -> bool:
        if isinstance(value, np.ndarray | np.void | memoryview):
            return any(np.may_share_memory(value, array) for array in arrays)
        if not isinstance(value, CONTAINERS) and id(value) not in seen:
            seen[id(value)] = value
            holders.append((value, depth))
        return False

    def detached(value: object) -> Any:
        if id(value) not in copies:
            copies[id(value)] = value, rewrite(value, is_shared, _copy)
        return copies[id(value)][1]

    result = detached(result)
    for holder, depth in holders:
        names = _field_names(holder)
        if not names and depth < _MOST_OBJECTS_DEEP:
            names, depth = _attribute_names(holder), depth + 1
        if isinstance(holder, collections.deque):
            for position, item in enumerate(list(holder)):
                if (own := detached(item)) is not item:
                    holder[position] = own
        for name in names:
            field = getattr(holder, name, None)
            if (own := detached(field)) is not field:
                object.__setattr__(holder, name, own)
    return result


def _field_names(value: Any) -> list[str]:
    if isinstance(value, type):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if attrs.has(type(value)):
        return [field.name for field in attrs.fields(type(value))]
    return list(vars(value)) if isinstance(value, types.SimpleNamespace) else []


def _copy(value: Any) -> Any:
    if isinstance(value, memoryview):
        return np.array(value).data
    return host_copy(value) if type(value) is np.ndarray else value.copy("K")


def _attribute_names(value: object) -> list[str]:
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
