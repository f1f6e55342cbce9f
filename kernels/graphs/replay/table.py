"""The arrays that a replay's steps work on, in one list that each call fills in."""

import math
import weakref
from typing import Any

from millstream.kernels.graphs.program import Base, View
from millstream.memory.allocator import Allocator, Array
from millstream.memory.buffer import Buffer
from millstream.memory.core import Region
from millstream.memory.layout import Layout
from millstream.memory.pending import Pending

Roots = dict[Base, Buffer]
"""A call's buffer for each base that isn't captured."""

_MOST_REMEMBERED = 8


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
    root = roots[view.base]
    return root, root.offset + view.offset


def _follow(chain: Pending | None, root: Buffer) -> Buffer:
    for step, outline in chain.steps() if chain else ():
        root = root.derive(step, outline)
    return root


def _array(allocator: Allocator, buffer: Buffer, layout: Layout, offset: int) -> Array:
    lease = buffer.lease
    assert lease.block is not None
    return allocator.array(lease.block.segment, lease.base + offset, layout)


class _Derived:
    """The arrays of one base's views.

    The pool hands the same memory, with the same array, to call after call. So they are remembered
    by that array, for as long as it lives.
    """

    def __init__(self, allocator: Allocator) -> None:
        self.places: list[tuple[int, Layout, int]] = []
        self._allocator = allocator
        self._known: dict[int, tuple[list[tuple[int, Array]], object]] = {}

    def of(self, root: Buffer) -> list[tuple[int, Array]]:
        known, key = self._known, id(root.array)
        entry = known.get(key)
        if entry is None:
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            arrays = [
                (slot, _array(self._allocator, root, layout, root.offset + offset))
                for slot, layout, offset in self.places
            ]
            entry = known[key] = arrays, weakref.ref(root.array, lambda _: known.pop(key, None))
        return entry[0]


class ArrayTable:
    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self._fixed: list[Any] = []
        self._slots: dict[View, int] = {}
        self._roots: list[tuple[int, Base]] = []
        self._derived: dict[Base, _Derived] = {}

    def reserve(self, value: object = None) -> int:
        self._fixed.append(value)
        return len(self._fixed) - 1

    def slot(self, operand: object) -> int:
        """Where a replay finds this scalar, or this view's array."""
        if type(operand) is not View:
            return self.reserve(operand)
        if operand not in self._slots:
            self._slots[operand] = self._place(operand)
        return self._slots[operand]

    def origin(self, view: View) -> tuple[int, int]:
        """The slot of an array, and the view's distance from it. No call has to make an array."""
        if view.base.kind in ("argument", "temporary"):
            return self.slot(view.base.root), view.offset
        return self.slot(view), 0

    def is_aligned(self, view: View) -> bool:
        """Whether, in every call, each element's address suits its dtype."""
        assert view.layout is not None
        if view.base.kind in ("argument", "temporary"):
            places = view.base.alignment, view.offset, *view.layout.strides
            return math.gcd(*places) % view.layout.dtype.alignment == 0
        return bool(self._fixed[self.slot(view)].flags.aligned)

    def fill(self, roots: Roots) -> list[Any]:
        table = self._fixed.copy()
        for slot, base in self._roots:
            table[slot] = roots[base].array
        for base, derived in self._derived.items():
            for slot, array in derived.of(roots[base]):
                table[slot] = array
        return table

    def _place(self, view: View) -> int:
        base, layout, offset = view.base, view.layout, view.offset
        assert layout is not None
        if base.buffer is not None:
            return self.reserve(_array(self.allocator, base.buffer, layout, offset))
        if base.values is not None:
            return self.reserve(self.allocator.array(base.values, offset, layout))
        slot = self.reserve()
        if view == base.root:
            self._roots.append((slot, base))
        else:
            derived = self._derived.setdefault(base, _Derived(self.allocator))
            derived.places.append((slot, layout, offset))
        return slot
