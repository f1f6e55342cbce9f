"""Which bytes a failure has spoilt.

Marks are read and changed when a task runs, not when it is submitted. Tasks that share a byte run
in submit order, so each one finds just what the tasks before it left.

A region's `marks` is a list so that it is cheap to make and to share. It is empty while there are
no marks, and otherwise holds one index of them.
"""

import itertools
import os
from collections.abc import Iterable
from typing import Any

from millstream.base.native import Lock
from millstream.memory.core import Region, Storage, Subregion
from millstream.memory.history.byteset import ByteSet, overlap
from millstream.memory.history.extents import Extents
from millstream.memory.history.footprints import EVERYTHING, Footprint
from millstream.memory.layout import Layout

# Tasks on different bytes of one allocation may run at once, and share its marks.
_lock = Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock.reset)
_ages = itertools.count()


class Mark:
    """A region's bytes. They are listed only if a part heals, since there may be millions."""

    __slots__ = ("age", "ban", "cause", "footprint", "layout", "left", "offset")

    def __init__(self, region: Region, cause: object = None, *, ban: bool = False) -> None:
        self.cause = cause
        # A ban stops writers, and stays until it is lifted. Other marks stop readers.
        self.ban = ban
        self.age = next(_ages)
        self.left: ByteSet | None = None
        layout: Layout | None
        if isinstance(region, Subregion):
            layout, offset = region.layout, region.offset
        else:
            assert isinstance(region, Storage)
            # An output with no bytes must still be able to carry its producer's failure.
            layout, offset = region.layout if region.nbytes else None, 0
        self.layout, self.offset = layout, offset
        self.footprint = EVERYTHING if layout is None else Footprint.of(layout, offset)

    @property
    def is_empty(self) -> bool:
        return self.footprint.low == self.footprint.high

    def bytes(self) -> ByteSet:
        if self.left is not None:
            return self.left
        return ByteSet.everything() if self.layout is None else ByteSet.of(self.layout, self.offset)

    def touches(self, access: "Mark") -> bool:
        if self.layout is None or access.layout is None:
            return not access.is_empty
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
    found = _lock.call(_touching, region, Mark(region), writing)
    return min(found, key=lambda mark: mark.age).cause if found else None


def overwrite(region: Region, cause: object = None) -> None:
    """The region's bytes are now spoilt by `cause`, or good if that is None."""
    _lock.call(_overwrite, region, Mark(region, cause))


def ban(regions: Iterable[Region], cause: object) -> None:
    for region in regions:
        _lock.call(_add, region, Mark(region, cause, ban=True))


def lift(regions: Iterable[Region], cause: object) -> None:
    """Take away the bans that were made for `cause`."""
    for region in regions:
        _lock.call(_lift, region, cause)


# The two below return what they remove, so that an exception's frames go outside the lock.


def _overwrite(region: Region, access: Mark) -> list[Mark]:
    whole = isinstance(region, Storage)
    spoilt = _touching(region, access, False)
    healed = _remove(region, [mark for mark in spoilt if whole or mark.heal(access)])
    if access.cause is not None:
        _add(region, access)
    return healed


def _lift(region: Region, cause: object) -> list[Mark]:
    bans = _touching(region, Mark(region), True)
    return _remove(region, [mark for mark in bans if mark.cause is cause])


def _touching(region: Region, access: Mark, bans: bool) -> list[Mark]:
    if not region.marks:
        return []
    near: list[Mark] = region.marks[0].meeting(access.footprint)
    whole = isinstance(region, Storage)
    return [mark for mark in near if mark.ban == bans and (whole or mark.touches(access))]


def _add(region: Region, mark: Mark) -> None:
    if not mark.is_empty:
        if not region.marks:
            region.marks.append(Extents[Mark]())
        region.marks[0].add(mark)


def _remove(region: Region, marks: list[Mark]) -> list[Mark]:
    for mark in marks:
        region.marks[0].remove(mark)
    if marks and not region.marks[0]:
        region.marks.clear()
    return marks
