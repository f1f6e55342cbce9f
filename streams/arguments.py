"""A function's arguments on their way in, and its result on its way out."""

import collections
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np

from millstream.memory.allocator import Allocator, Array, HostArray
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.history import Region, Storage
from millstream.memory.pending import Pending, Placed
from millstream.streams.node import Node
from millstream.streams.task import Task
from millstream.streams.work import Work

_ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None)})
_ARRAYS = (np.ndarray, memoryview, bytearray)
# How far a result is searched through objects that declare no fields, and may lead anywhere.
_MOST_OBJECTS_DEEP = 3


def substitute(value: Any, replace: Callable[[Any], Any], seen: dict[int, Any]) -> Any:
    """`value` with `replace` applied to all within its lists, tuples and dicts.

    A container in which nothing changes is the same object, so the function can still change it.
    """
    if type(value) in _ATOMS:
        return value
    if not isinstance(value, list | tuple | dict):
        return replace(value)
    items = value.values() if isinstance(value, dict) else value
    if _ATOMS.issuperset(map(type, items)):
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


@attrs.frozen
class _BufferSlot:
    place: Placed | Pending
    writable: bool


@attrs.frozen
class _ResultSlot:
    work: Work


class Arguments:
    """Holds slots in place of the buffers and tasks among a call's arguments."""

    def __init__(
        self, device: Any, args: tuple[Any, ...], kwargs: dict[str, Any], allocator: Allocator
    ) -> None:
        self.reads: list[Region] = []
        self.writes: list[Region] = []
        self.storages: list[Storage] = []
        self.after: list[Node] = []
        self.inputs: list[Work] = []
        self.layouts: list[Any] = []
        self.nbytes = 0  # Of buffers and arrays, and of arguments that are themselves `bytes`.
        self._device = device
        self._allocator = allocator
        self._lent: list[tuple[Array, HostArray, bool]] = []
        self._call: tuple[tuple[Any, ...], dict[str, Any]] = (args, kwargs)
        array_bytes, is_plain = 0, True
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is np.ndarray:
                array_bytes += value.nbytes
            elif kind is bytes:
                self.nbytes += len(value)
            elif kind not in _ATOMS:
                is_plain = False
        if is_plain:
            self.nbytes += array_bytes
        else:
            self._call = substitute(self._call, self._capture, {})

    def _capture(self, value: Any) -> Any:
        if isinstance(value, Task):
            self.after.append(value._node)
            self.inputs.append(value._work)
            if value.out is None:
                return _ResultSlot(value._work)
            return substitute(value.out, self._capture, {})
        writable = isinstance(value, Writes)
        buffer = value.buffer if writable else value
        if not isinstance(buffer, Buffer):
            if isinstance(value, _ARRAYS):
                self.nbytes += len(value) if isinstance(value, bytearray) else value.nbytes
            return value
        buffer._check(self._device, write=writable)
        self.reads.append(buffer._region)
        if writable:
            self.writes.append(buffer._region)
        self.storages.append(buffer._lease.storage)
        if buffer._layout is not None:
            self.layouts.append(buffer._layout)
            self.nbytes += buffer._layout.nbytes
        return _BufferSlot(buffer._place(), writable)

    def open(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments as the function is to see them."""
        if not (self.reads or self.inputs):
            return self._call
        call: tuple[tuple[Any, ...], dict[str, Any]] = substitute(self._call, self._fill, {})
        return call

    def _fill(self, value: Any) -> Any:
        if type(value) is _ResultSlot:
            return value.work.result
        if type(value) is not _BufferSlot:
            return value
        native = value.place.resolve().array
        array = self._allocator.to_host(native).view()
        array.flags.writeable = value.writable
        self._lent.append((native, array, value.writable))
        return array

    def close(self, result: object) -> object:
        """Take the arrays back. Returns the result, with nothing in it that shares their memory."""
        if not self._lent:
            return result
        if not self._allocator.on_host:
            for native, array, writable in self._lent:
                if writable:
                    self._allocator.from_host(native, array)
        return detach(result, [array for _, array, _ in self._lent])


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
