"""What a plan may depend on, and the key that stands for it in the cache."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from millstream.base.errors import DTypeError
from millstream.kernels.values import Key, keep
from millstream.memory.layout import Layout
from millstream.memory.spec import Spec
from millstream.streams.task import Task

Form: TypeAlias = Layout | type
"""What a plan knows of an operand: a buffer's layout, or a scalar's type but not its value."""

WEAK_SCALARS = frozenset({bool, int, float, complex})
SCALARS = WEAK_SCALARS | {type(None)} | {np.dtype(code).type for code in "?bhilqBHILQefdgFDG"}
"""The types of operand that are passed to a kernel as they are."""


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

    def key(self, token: object, options: Key, inferred: Hashable) -> Hashable:
        """None if it can't be cached. `launch` builds the plainest keys itself, in this form."""
        if options.unknown:
            return None
        outs: Hashable = self.outs[0] if self.outs and len(self.outs) == 1 else self.outs
        if self.written or self.adds or self.aliased or inferred:
            outs = (outs, self.written, self.adds, self.aliased, inferred)
        return (token, outs, tuple(options.items) or None, *self.operands)


def attributes_key(attributes: Mapping[str, object]) -> Key:
    key = Key()
    for name in sorted(attributes):
        key.items.append(name)
        key.add(attributes[name])
    if key.apart and isinstance(key.apart[0], Task):
        raise DTypeError("A task can't be a kernel's attribute. Pass it by position, or await it.")
    if key.apart:
        raise DTypeError(
            "A buffer can't be a kernel's attribute, where nothing would order its use. "
            "Pass it by position, as an operand."
        )
    return key


def keep_attributes(attributes: Mapping[str, object]) -> dict[str, Any]:
    return {name: keep(value) for name, value in attributes.items()}
