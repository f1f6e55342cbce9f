"""Which bytes a failure has spoilt.

Marks are read and changed when a task runs, not when it is submitted. Tasks that share a byte run
in submit order, so each one finds just what the tasks before it left.

A region's `marks` is a list so that it is cheap to make and to share. It is empty while there are
no marks, and otherwise holds one index of them.
"""

import itertools
import threading
from collections.abc import Iterable
from typing import Any

from millstream.memory.byteset import ENDLESS, ByteSet, overlap
from millstream.memory.extents import Extents
from millstream.memory.history import Region, Storage, View
from millstream.memory.spec import Layout

# Tasks on different bytes of one allocation may run at once, and share its marks.
_lock = threading.Lock()
_ages = itertools.count()


class Mark:
    """A region's bytes. They are listed only if a part heals, since there may be millions."""

    __slots__ = ("age", "cause", "fence", "high", "layout", "left", "low", "offset")

    def __init__(self, region: Region, cause: object = None, *, fence: bool = False) -> None:
        self.cause = cause
        # A fence stops writers, and stays until it is lifted. Other marks stop readers.
        self.fence = fence
        self.age = next(_ages)
        self.left: ByteSet | None = None
        layout: Layout | None
        if isinstance(region, View):
            layout, offset = region.layout, region.offset
        else:
            assert isinstance(region, Storage)
            # An output with no bytes must still be able to carry its producer's failure.
            layout, offset = region.layout if region.nbytes else None, 0
        self.layout, self.offset = layout, offset
        self.low = -ENDLESS if layout is None else offset + layout.low
        self.high = ENDLESS if layout is None else offset + layout.high

    def bytes(self) -> ByteSet:
        if self.left is not None:
            return self.left
        return ByteSet.everything() if self.layout is None else ByteSet.of(self.layout, self.offset)

    def touches(self, access: "Mark") -> bool:
        if self.layout is None or access.layout is None:
            return access.low < access.high
        if not overlap(self.layout, access.layout, access.offset - self.offset):
            return False
        return self.left is None or bool(self.left & access.bytes())

    def heal(self, access: "Mark") -> bool:
        """Returns whether that has healed all of it."""
        if self.layout is access.layout and self.offset == access.offset:
            return True
        self.left = self.bytes() - access.bytes()
        return not self.left


def find(region: Region, *, writing: bool) -> Any:
    """The cause of the oldest mark that forbids this access, or None."""
    with _lock:
        found = _touching(region, Mark(region), fences=writing)
    return min(found, key=lambda mark: mark.age).cause if found else None


def overwrite(region: Region, cause: object = None) -> None:
    """The region's bytes are now spoilt by `cause`, or good if that is None."""
    access = Mark(region, cause)
    whole = isinstance(region, Storage)
    with _lock:
        spoilt = _touching(region, access, fences=False)
        _remove(region, [mark for mark in spoilt if whole or mark.heal(access)])
        if cause is not None:
            _add(region, access)


def fence(regions: Iterable[Region], cause: object) -> None:
    with _lock:
        for region in regions:
            _add(region, Mark(region, cause, fence=True))


def lift(regions: Iterable[Region], cause: object) -> None:
    """Take away the fences that were put up for `cause`."""
    with _lock:
        for region in regions:
            fences = _touching(region, Mark(region), fences=True)
            _remove(region, [mark for mark in fences if mark.cause is cause])


def _touching(region: Region, access: Mark, *, fences: bool) -> list[Mark]:
    if not region.marks:
        return []
    near: list[Mark] = region.marks[0].meeting(access)
    whole = isinstance(region, Storage)
    return [mark for mark in near if mark.fence == fences and (whole or mark.touches(access))]


def _add(region: Region, mark: Mark) -> None:
    if mark.low < mark.high:
        if not region.marks:
            region.marks.append(Extents[Mark]())
        region.marks[0].add(mark)


def _remove(region: Region, marks: list[Mark]) -> None:
    for mark in marks:
        region.marks[0].remove(mark)
    if marks and not region.marks[0]:
        region.marks.clear()
