"""How a Python value, such as an attribute or a graph's argument, is kept and keyed.

What compares by value is kept as a snapshot, and is the same as another if their types and bits
agree all the way down. What compares by identity is kept as itself, and is in a key only by its id.
Anything else is kept as itself too, and is never the same twice.
"""

import copy
import enum
import struct
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from millstream.kernels.parts import parts_of
from millstream.memory.buffer import Buffer, Writes
from millstream.streams.calls.containers import Parts, rewrite
from millstream.streams.task import Task

_EXACT = frozenset({bool, int, type(None), type(...), type})  # Equal only if they are the same.
_TEXTS = frozenset({bytes, str})
_ATOMS = _EXACT | _TEXTS | {float, complex}
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_bits = struct.Struct("dd").pack


def is_device_value(value: object) -> bool:
    return isinstance(value, Buffer | Task | Writes)


def is_array(value: object) -> bool:
    """NumPy's or another library's."""
    return hasattr(type(value), "__array__") and not isinstance(value, np.generic)


def keep(value: object) -> Any:
    """The value as it is now, to be passed later in its place. Any thread may call this.

    Buffers and tasks stay themselves. NumPy's arrays become read-only.
    """
    return transform(value, _is_whole, _keep_whole)


def _is_whole(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return _is_plain_array(value)
    return is_device_value(value) or is_array(value)


def _is_plain_array(value: object) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def _keep_whole(value: object) -> Any:
    if is_device_value(value):
        return value
    if type(value) is not np.ndarray:
        # A tensor that is part of an autograd graph can be cloned, but not deep-copied.
        return value.clone() if hasattr(value, "clone") else copy.deepcopy(value)
    data, order = _bytes_of(value)
    return (
        value
        if id(data) == id(value.base)
        else np.ndarray(value.shape, value.dtype, data, order=order)
    )


def _bytes_of(array: Any) -> tuple[bytes, Any]:
    """With their order. A kept array lies in its bytes, which its key then shares."""
    flags, base = array.flags, array.base
    order = "F" if flags.fnc else "C"
    if type(base) is bytes and len(base) == array.nbytes and flags.forc:
        return base, order
    return array.tobytes(order), order


def _is_constant(value: object) -> bool:
    """Whether it never changes, and is described by its type and its value."""
    if isinstance(value, np.generic):
        return not isinstance(value, np.void)  # That may be a view of an array's row.
    return isinstance(value, np.dtype | enum.Enum | type)


def has_identity(value: Any) -> bool:
    return type(value).__eq__ is object.__eq__ or isinstance(value, _METHODS)  # type: ignore[comparison-overlap]


def is_kept_as_itself(value: object) -> bool:
    return _is_constant(value) or has_identity(value)


def transform(value: object, chosen: Callable[[Any], bool], change: Callable[[Any], object]) -> Any:
    """A copy of the value, with `change` applied to what is `chosen` in it."""
    if type(value) in _ATOMS or (type(value) is tuple and {*map(type, value)} <= _ATOMS):
        return value
    return rewrite(value, chosen, change, value_parts, copy_all=True)


def value_parts(value: object) -> Parts | None:
    """What it holds, if it compares by value."""
    if type(value) is tuple:
        return Parts(value, (), tuple)
    is_whole = is_device_value(value) or is_kept_as_itself(value) or _is_plain_array(value)
    return None if is_whole else parts_of(value)


class Key:
    """Takes values in, and stands for them in a cache. What is `chosen` in them is set apart."""

    __slots__ = (
        *("_around", "_chosen", "apart", "containers", "identified", "items", "nbytes", "unknown"),
    )

    def __init__(self, chosen: Callable[[Any], bool] = is_device_value) -> None:
        self.items: list[Any] = []  # The key itself, which refers to no value that can change.
        self.apart: list[Any] = []
        self.containers: list[Any] = []  # Those that are in it by their value, but for tuples.
        self.identified: list[object] = []  # Those that are in it by their id.
        self.unknown: list[object] = []  # Those that are never the same twice. It has no key then.
        self.nbytes = 0
        self._chosen = chosen
        self._around: list[int] = []

    def add(self, value: Any) -> None:
        kind, items = type(value), self.items
        if kind in _EXACT:
            items += kind, value
        elif kind in _TEXTS:
            items += kind, value
            self.nbytes += len(value)
        elif kind is float or kind is complex:
            items += kind, _bits(value.real, value.imag)
        elif kind is tuple:
            items += kind, len(value)
            for item in value:
                self.add(item)
        elif kind is Buffer or self._chosen(value):
            items.append(Buffer)
            self.apart.append(value)
        elif _is_constant(value):
            items += kind, _scalar_bits(value) if isinstance(value, np.generic) else value
        elif _is_plain_array(value):
            data, order = _bytes_of(value)
            items += kind, value.dtype, value.shape, order, data
            self.nbytes += len(data)
        elif is_array(value) and not isinstance(value, np.ndarray):
            self.unknown.append(value)  # Its bits may be on a GPU.
        elif isinstance(value, _METHODS):
            # Each lookup makes a new method, so it goes by its object.
            items += kind, getattr(value, "__func__", None) or value.__name__
            self.identify(value.__self__)
        elif has_identity(value):
            self.identify(value)
        elif id(value) in self._around:
            items += None, self._around.index(id(value))
        else:
            if not isinstance(value, tuple):
                self.containers.append(value)
            self._around.append(id(value))
            self._add_parts(value)
            self._around.pop()

    def identify(self, value: object) -> None:
        self.items += id, id(value)
        self.identified.append(value)

    def _add_parts(self, value: object) -> None:
        if (parts := parts_of(value)) is None:
            self.unknown.append(value)
            return
        held, items = [*parts.seeds, *parts.contents], self.items
        items += type(value), len(held)
        starts = []
        for each in held:
            starts.append(len(items))
            self.add(each)
        if held and type(value) in (set, frozenset):  # Equal sets may differ in their order.
            ends = [*starts[1:], len(items)]
            members = [tuple(items[start:end]) for start, end in zip(starts, ends, strict=True)]
            items[starts[0] :] = [frozenset(members)]


def _scalar_bits(value: Any) -> Hashable:
    """A long double has padding, which holds anything."""
    return value.dtype, repr(value) if value.dtype.char in "gG" else value.tobytes()
