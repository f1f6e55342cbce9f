"""Which bytes a failure has spoilt.

Marks are read and changed when a task runs, not when it is submitted. Tasks that share a byte run
in submit order, so each one finds just what the tasks before it left.
"""

import threading
from collections.abc import Iterable
from typing import Any

import attrs

from millstream.memory.byteset import ByteSet
from millstream.memory.history import Region

# Tasks on different bytes of one allocation may run at once, and share its list of marks.
_lock = threading.Lock()


@attrs.frozen(eq=False)
class Mark:
    bytes: ByteSet
    cause: Any
    # A fence stops writers, and stays until it is lifted. Other marks stop readers.
    fence: bool = False


def find(region: Region, *, writing: bool) -> Any:
    """The cause of the oldest mark that forbids this access, or None."""
    wanted = region.bytes()
    with _lock:
        for mark in region.marks:
            if mark.fence == writing and mark.bytes & wanted:
                return mark.cause
    return None


def overwrite(region: Region, cause: object = None) -> None:
    """The region's bytes are now spoilt by `cause`, or good if that is None."""
    written = region.bytes()
    with _lock:
        marks = [
            mark if mark.fence else Mark(mark.bytes - written, mark.cause) for mark in region.marks
        ]
        if cause is not None:
            marks.append(Mark(written, cause))
        region.marks[:] = [mark for mark in marks if mark.bytes]


def fence(regions: Iterable[Region], cause: object) -> None:
    with _lock:
        for region in regions:
            region.marks.append(Mark(region.bytes(), cause, fence=True))


def lift(regions: Iterable[Region], cause: object) -> None:
    """Take away the fences that were put up for `cause`."""
    with _lock:
        for region in regions:
            region.marks[:] = [
                mark for mark in region.marks if not (mark.fence and mark.cause is cause)
            ]
