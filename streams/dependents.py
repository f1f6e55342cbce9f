"""Buffers that need something done when the buffer that they were taken from is written.

An element is a view for as long as that can't be told from a copy, so `a[i] += a[i - 1]` copies
nothing. A mirror is the opposite: a copy that has to pass for a view.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from millstream.base.errors import ClosedError
from millstream.base.sites import Site, caller
from millstream.memory.buffer import Buffer
from millstream.memory.elements import Elements
from millstream.memory.history import Region, Subregion
from millstream.memory.read_only import Mirror

# An element keeps all of its source's memory allocated, so only the latest few stay views.
_MOST_VIEWS = 8


class Device(Protocol):
    ops: Any

    def copy_aside(self, buffer: Buffer, site: Site) -> Buffer: ...


class Dependents:
    """Those of one device, or of one recording. It holds them weakly. The loop's thread only."""

    __slots__ = ("_device", "_elements", "_mirrors", "_undecided", "any")

    def __init__(self, device: Device) -> None:
        self._device = device
        self._elements: list[weakref.ref[Buffer]] = []  # The oldest first.
        self._undecided: list[weakref.ref[Buffer]] = []  # Each may be an element or a row.
        self._mirrors: list[weakref.ref[Mirror]] = []
        self.any = False  # False only if there are none.

    def add_element(self, element: Buffer) -> None:
        self.any = True
        if element._pending is not None:
            _add(self._undecided, element)
            return
        if len(self._elements) >= _MOST_VIEWS:
            self._elements = _living(self._elements)
        if len(self._elements) >= _MOST_VIEWS:
            self.separate(self._elements.pop(0)())
        self._elements.append(weakref.ref(element))

    def add_mirror(self, mirror: Mirror) -> None:
        self.any = True
        _add(self._mirrors, mirror)

    def before(self, writes: Sequence[Region]) -> None:
        """`before_write`, for work that is about to be submitted. Most find nothing to do."""
        found, alive = bool(self._undecided), bool(self._mirrors)
        for reference in self._elements:
            element: Elements | None = reference()
            if element is not None:
                alive = True
                found = found or touches_any(writes, element)
        if found:
            self.before_write(lambda buffer: touches_any(writes, buffer))
        elif not alive:
            self._elements.clear()
            self.any = False

    def after(self, writes: Sequence[Region], stream: object) -> None:
        if self._mirrors:
            self.after_write(lambda buffer: touches_any(writes, buffer), stream)

    def before_write(self, touches: Callable[[Buffer], bool]) -> None:
        """Separate the elements whose bytes are about to change."""
        self._undecided = _living(self._undecided)
        for group in (self._elements, self._undecided):
            for reference in group.copy():
                element = reference()
                if element is not None and touches(element):
                    self.separate(element)
                    group[:] = [each for each in group if each is not reference]

    def after_write(self, touches: Callable[[Buffer], bool], stream: object) -> None:
        """Renew the mirrors whose sources have changed."""
        self._mirrors = _living(self._mirrors)
        for reference in self._mirrors.copy():
            mirror = reference()
            if mirror is None or not (mirror.source._lease.owner and mirror.copy._lease.owner):
                continue
            if touches(mirror.source):
                op = getattr(self._device.ops, mirror.op)
                op(mirror.source, *mirror.arguments, out=mirror.copy, stream=stream)

    def separate_all(self) -> None:
        while self._elements:
            self.separate(self._elements.pop()())

    def separate(self, element: Buffer | None) -> None:
        """Give an element memory of its own."""
        if element is None or element._lease.owner is None:
            return
        if element._outline().ndim is None and element._known() is None:
            element._move_to(element._unless_scalar())
        elif element._scalar:
            try:
                element._move_to(self._device.copy_aside(element, caller()))
            except ClosedError:  # Then nothing can write its source either.
                return


def touches_any(writes: Sequence[Region], buffer: Elements) -> bool:
    own: Region = buffer._region
    for region in writes:
        if region.marks is own.marks and (not isinstance(own, Subregion) or own.overlaps(region)):
            return True
    return False


def _living(references: list[Any]) -> list[Any]:
    return [each for each in references if each() is not None]


def _add(references: list[Any], value: object) -> None:
    if len(references) >= _MOST_VIEWS and len(references).bit_count() == 1:
        references[:] = _living(references)
    references.append(weakref.ref(value))
