"""Buffers that need something done when the buffer that they were taken from is written.

An element is a view for as long as that can't be told from a copy, so `a[i] += a[i - 1]` copies
nothing. A mirror is the opposite: a copy that has to pass for a view.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from millstream.base.errors import ClosedError, UsageError
from millstream.base.sites import Site, caller
from millstream.memory.buffer import Buffer
from millstream.memory.core import Dependents as BaseDependents
from millstream.memory.core import Region, Subregion
from millstream.memory.elements import Elements
from millstream.memory.read_only import Mirror
from millstream.streams.engine.work import Work

_FIRST_SWEEP = 8


class Device(Protocol):
    @property
    def ops(self) -> Any: ...

    def copy_aside(self, buffer: Buffer, site: Site) -> Buffer: ...


class Dependents(BaseDependents):
    """Those of one device, or of one recording. It holds them weakly. The loop's thread only."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._undecided: list[weakref.ref[Buffer]] = []  # Each may be an element or a row.
        self._mirrors: list[weakref.ref[Mirror]] = []

    def add_element(self, element: Buffer) -> None:
        if element.pending is not None:
            self.has_others = True
            _add(self._undecided, element)
            return
        while not self.keep_as_view(element):
            self.separate(self.elements.pop(0)())

    def add_mirror(self, mirror: Mirror) -> None:
        self.has_others = True
        _add(self._mirrors, mirror)

    def before(self, work: Work) -> None:
        """`before_write`, for work that is about to be submitted."""
        writes = partial(touches_any, work.writes)
        if self._mirrors and work.reads_as_it_writes():
            self.refuse_lagging(partial(touches_any, work.reads), writes)
        self.before_write(writes)
        self.has_others = bool(self._undecided or self._mirrors)

    def after(self, writes: Sequence[Region], stream: object) -> None:
        if self._mirrors:
            self.after_write(partial(touches_any, writes), stream)

    def before_write(self, touches: Callable[[Buffer], bool]) -> None:
        """Separate the elements whose bytes are about to change."""
        self._undecided = _living(self._undecided)
        for group in (self.elements, self._undecided):
            for reference in group.copy():
                element = reference()
                if element is not None and element.lease.owner is not None and touches(element):
                    self.separate(element)
                    group[:] = [each for each in group if each is not reference]

    def after_write(self, touches: Callable[[Buffer], bool], stream: object) -> None:
        """Renew the mirrors whose sources have changed."""
        for mirror in self._living_mirrors():
            if touches(mirror.source):
                op = getattr(self._device.ops, mirror.op)
                op(mirror.source, *mirror.arguments, out=mirror.copy, stream=stream)

    def refuse_lagging(
        self, reads: Callable[[Buffer], bool], writes: Callable[[Buffer], bool]
    ) -> None:
        """A mirror is renewed between tasks, so it can't show a task the task's own writes."""
        stale = set()  # The oldest mirrors come first, and one may be the source of another.
        for mirror in self._living_mirrors():
            if not (writes(mirror.source) or mirror.source.lease in stale):
                continue
            stale.add(mirror.copy.lease)
            if reads(mirror.copy):
                raise UsageError(
                    f"This call reads {mirror.copy!r} and writes its source. NumPy would have a "
                    "view there, but this is a copy, which wouldn't show the call's own writes. "
                    "Take it inside the call, or pass a copy() if the old values will do."
                )

    def _living_mirrors(self) -> list[Mirror]:
        self._mirrors = _living(self._mirrors)
        mirrors = [reference() for reference in self._mirrors]
        return [m for m in mirrors if m and m.source.lease.owner and m.copy.lease.owner]

    def before_lending(self, buffer: object) -> None:
        """User code might keep an element's array, or write the source while it holds that."""
        for group in (self.elements, self._undecided):
            for place, reference in enumerate(group):
                if reference() is buffer:
                    self.separate(group.pop(place)())
                    return

    def separate_all(self) -> None:
        while self.elements:
            self.separate(self.elements.pop()())

    def separate(self, element: Buffer | None) -> None:
        """Give an element memory of its own."""
        if element is None or element.lease.owner is None:
            return
        if element.outline().ndim is None and element.known_layout() is None:
            element.move_to(element.unless_scalar())
        elif element.scalar:
            try:
                element.move_to(self._device.copy_aside(element, caller()))
            except ClosedError:  # Then nothing can write its source either.
                return


def touches_any(writes: Sequence[Region], buffer: Elements) -> bool:
    own: Region = buffer.region
    for region in writes:
        if region.marks is own.marks and (not isinstance(own, Subregion) or own.overlaps(region)):
            return True
    return False


def _living(references: list[Any]) -> list[Any]:
    return [each for each in references if each() is not None]


def _add(references: list[Any], value: object) -> None:
    if len(references) >= _FIRST_SWEEP and len(references).bit_count() == 1:
        references[:] = _living(references)
    references.append(weakref.ref(value))
