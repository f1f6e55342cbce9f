"""What a plan may depend on, and the key that stands for it in the cache."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from millstream.base.errors import DTypeError
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.spec import Layout, Spec
from millstream.streams.task import Task

Form: TypeAlias = Layout | type
"""What a plan knows of an operand: a buffer's layout, or a scalar's type but not its value."""

WEAK_SCALARS = frozenset({bool, int, float, complex})
SCALARS = WEAK_SCALARS | {type(None)} | {np.dtype(code).type for code in "?bhilqBHILQefdgFDG"}
"""The types of operand that are passed to a kernel as they are."""

_PLAIN = frozenset({bool, int, str, bytes, type(None), type})


def spec_of(form: Form) -> Spec | None:
    if isinstance(form, Layout):
        return form.spec
    return None if form is type(None) else Spec((), form, weak=form in WEAK_SCALARS)


@attrs.define
class Signature:
    operands: tuple[Form, ...]
    attributes: Mapping[str, Any]
    outs: tuple[Layout, ...] | None = None  # The caller's own.
    written: tuple[int, ...] = ()  # The operands that are changed in place.
    adds: bool = False  # Whether the outputs are added to.
    aliased: bool = False  # Whether an output shares bytes with an operand.
    values: Mapping[int, Any] = attrs.field(factory=dict)  # Of operands that shapes depend on.

    def key(self, token: object, inferred: Hashable = None) -> Hashable:
        """None if it can't be cached. `launch` builds the plainest keys itself, in this form."""
        outs: Hashable = self.outs[0] if self.outs and len(self.outs) == 1 else self.outs
        if self.written or self.adds or self.aliased or inferred:
            outs = (outs, self.written, self.adds, self.aliased, inferred)
        try:
            return (token, outs, attributes_key(self.attributes), *self.operands)
        except Unhashable:
            return None


class Unhashable(Exception):
    """An attribute has no value to go by."""


def attributes_key(attributes: Mapping[str, Any]) -> Hashable:
    if not attributes:
        return None
    return frozenset([(name, freeze(value)) for name, value in attributes.items()])


def freeze(value: Any) -> Hashable:
    """By type and value: 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals itself."""
    kind: type = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, float | complex):
        return kind, repr(value)
    if isinstance(value, tuple | list):
        return kind, *map(freeze, value)
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(freeze, value))
    if isinstance(value, dict):
        return kind, *map(freeze, value.items())
    if isinstance(value, slice):
        return kind, *map(freeze, (value.start, value.stop, value.step))
    if isinstance(value, Buffer | Writes):
        raise DTypeError(
            "A buffer can't be a kernel's attribute, where nothing would order its use. "
            "Pass it by position, as an operand."
        )
    if isinstance(value, Task):
        raise DTypeError("A task can't be a kernel's attribute. Pass it by position, or await it.")
    try:
        hash(value)
    except TypeError:
        raise Unhashable from None
    return kind, value


def snapshot(value: Any) -> Any:
    """An attribute as it is now, safe from later changes to its containers and arrays."""
    if type(value) is dict:
        return {name: snapshot(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return copy.copy(value) if isinstance(value, np.ndarray | set | bytearray) else value
