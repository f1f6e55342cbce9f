"""Arrays over a buffer's memory that a program's function has been given, and may have kept.

NumPy has every view keep its base alive. So each call gets an array with a base of its own, and the
memory has an alias for just as long as that base lives, wherever the function has hidden a view.
"""

import weakref
from typing import Any

import numpy as np

from millstream.memory.allocator import HostArray

_CLOSED = object()
_ndarray = np.ndarray


class _Base(np.ndarray[Any, Any]):
    """NumPy shortens a chain of bases, but not past a change of type."""


class Alias(weakref.ref[Any]):
    """Dead once no array over the memory is left of one call."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


class Aliases:
    """Those of one lease. A worker's `add` and the pool's `close` each enter the same set before
    they look at it, so one of them is sure to see the other."""

    __slots__ = ("_members", "_views")

    def __init__(self) -> None:
        self._members: set[object] = set()
        self._views: list[tuple[HostArray, HostArray]] = []  # The first array, and a `_Base` of it.

    def add(self, array: HostArray) -> tuple[HostArray, Alias] | None:
        """A view for a function. None if the pool may have promised the memory to another."""
        if not self._views:
            self._views.append((array, array.view(_Base)))
        first, view = self._views[0]
        base = (view if first is array else array.view(_Base)).view()
        alias = Alias(base, self._members.discard)
        self._members.add(alias)
        return None if _CLOSED in self._members else (base.view(_ndarray), alias)

    def remain(self) -> bool:
        """From the pool, which has the lease back: allow no more, and say if there are any."""
        self._members.add(_CLOSED)
        return len(self._members) > 1
