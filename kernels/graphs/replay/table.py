"""The arrays that a replay's steps work on, in one list that each call fills in."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from millstream.kernels.graphs.core import Base, KernelStep, View
from millstream.kernels.graphs.program import (
    Anchor,
)
from millstream.kernels.loops.machine import Origins
from millstream.memory.allocator import Allocator, Array
from millstream.memory.buffer import Buffer
from millstream.memory.core import Aliases, Lending, Pending, Region
from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import ALIGNMENT
from millstream.streams.engine.core import Node

Roots = dict[Base, Buffer]
"""A call's buffer for each base that isn't captured."""

Watches = dict[Base, Aliases | None]
"""For each base of which a user's kernel gets an array, the aliases of its memory in one replay."""

_MOST_REMEMBERED = 8
_START = layout_of((0,), np.dtype("uint8"))


def buffer_of(view: View, roots: Roots) -> Buffer:
    if view.layout is None:
        return _follow(view.chain, _origin(view, roots)[0])
    buffer, offset = _origin(view, roots)
    same = view.layout is buffer.layout and offset == buffer.offset
    return buffer if same else buffer.at(view.layout, offset)


def region_of(view: View, roots: Roots) -> Region:
    buffer, offset = _origin(view, roots)
    if view.layout is None:
        return buffer.region
    return buffer.region_of(view.layout, offset)


def _origin(view: View, roots: Roots) -> tuple[Buffer, int]:
    """A buffer of the view's allocation, and the view's offset in that."""
    if view.base.buffer is not None:
        return view.base.buffer, view.offset
    root = roots[view.base.home or view.base]
    return root, root.offset + view.base.shift + view.offset


def _follow(chain: Pending | None, root: Buffer) -> Buffer:
    for step, outline in chain.steps() if chain else ():
        root = root.derive(step, outline)
    return root


class Pass(Protocol):
    """A replay's pass through its steps."""

    node: Node
    watches: Watches

    def resume(self) -> object: ...


def lending(
    step: KernelStep, call: Callable[..., object], allocator: Allocator, run: Pass
) -> Callable[..., object]:
    """The call, as one replay is to make it. A user's kernel may keep the arrays that it gets."""
    if step.kernel.pure:
        return call
    given = (*step.operands, *step.scratch, *step.outs)
    watches = [run.watches.get(each.base) if type(each) is View else None for each in given]
    return Lending(call, allocator, watches, step.written)


class _Derived:
    """The arrays of one base's views.

    The pool hands the same memory, with the same array, to call after call. So they are remembered
    by that array, for as long as it lives.
    """

    def __init__(self, allocator: Allocator) -> None:
        self.places: list[tuple[int, Layout, int]] = []
        self._allocator = allocator
        self._known: dict[int, tuple[list[tuple[int, Array]], object]] = {}

    def of(self, root: Buffer | Anchor) -> list[tuple[int, Array]]:
        known, key = self._known, id(root.array)
        entry = known.get(key)
        if entry is None:
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            segment, start, _ = root if isinstance(root, Anchor) else Anchor.of(root)
            arrays = [
                (slot, self._allocator.array(segment, start + offset, layout))
                for slot, layout, offset in self.places
            ]
            entry = known[key] = arrays, weakref.ref(root.array, lambda _: known.pop(key, None))
        return entry[0]


class ArrayTable:
    """The first slot has the `Origins`, from which a routine finds its elements with no array."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self._fixed: list[Any] = [None]
        self._slots: dict[View, int] = {}
        self._roots: list[tuple[int, Base]] = []
        self._derived: dict[Base, _Derived] = {}
        self._origins: list[int] = []

    def reserve(self, value: object = None) -> int:
        self._fixed.append(value)
        return len(self._fixed) - 1

    def slot(self, operand: object) -> int:
        """Where a replay finds this scalar, or this view's array."""
        if type(operand) is not View:
            return self.reserve(operand)
        if (home := operand.base.home) is not None:
            operand = View(home, operand.layout, operand.base.shift + operand.offset)
        if operand not in self._slots:
            self._slots[operand] = self._place(operand)
        return self._slots[operand]

    def origin(self, base: Base) -> int:
        """Give the base's address a position among the origins."""
        if base.anchor is None:
            self._origins.append(self.slot(base.root))
        else:
            self._origins.append(self.slot(View(base, _START)))
            base.alignment = math.gcd(self._fixed[self._origins[-1]].ctypes.data, ALIGNMENT)
        return len(self._origins) - 1

    def fill(self, roots: Mapping[Base, Buffer | Anchor]) -> list[Any]:
        table = self._fixed.copy()
        for slot, base in self._roots:
            table[slot] = roots[base].array
        for base, derived in self._derived.items():
            for slot, array in derived.of(roots[base]):
                table[slot] = array
        if self._origins:
            table[0] = Origins(table, self._origins)
        return table

    def _place(self, view: View) -> int:
        base, layout, offset = view.base, view.layout, view.offset
        assert layout is not None
        if base.anchor is not None:
            segment, start, _ = base.anchor
            return self.reserve(self.allocator.array(segment, start + offset, layout))
        slot = self.reserve()
        if view == base.root:
            self._roots.append((slot, base))
        else:
            derived = self._derived.setdefault(base, _Derived(self.allocator))
            derived.places.append((slot, layout, offset))
        return slot
