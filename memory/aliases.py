"""Arrays over a buffer's memory that the program's code has been given, and may have kept.

Every view of an array keeps that array's base alive. So each call gets an array with a base of its
own, and the memory has an alias for just as long as that base lives, wherever the code has hidden a
view. Meanwhile the pool gives the memory to no other buffer.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from millstream.memory.allocator import Allocator, Array
from millstream.memory.core import Lease

_CLOSED = object()


class Alias(weakref.ref[Any]):
    """Dead once no array over the memory is left of one call."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


class Aliases:
    """Those of one lease. A worker's `add` and the pool's `remain` each enter the same set before
    they look at it, so one of them is sure to see the other."""

    __slots__ = ("_members",)

    def __init__(self) -> None:
        self._members: set[object] = set()

    def add(self, base: object) -> Alias | None:
        """None if the pool may have promised the memory to another buffer already."""
        alias = Alias(base, self._members.discard)
        self._members.add(alias)
        return None if _CLOSED in self._members else alias

    def exist(self) -> bool:
        return bool(self._members - {_CLOSED})

    def remain(self) -> bool:
        """From the pool, which has the lease back: allow no more, and say if there are any."""
        self._members.add(_CLOSED)
        return len(self._members) > 1


def watch(lease: Lease) -> Aliases | None:
    """The program's code is going to see the memory. None in a simulation of shapes alone."""
    if lease.aliases is None and (lease.block is None or lease.block.segment is not None):
        lease.aliases = Aliases()
    return lease.aliases


class Lent:
    """Some arrays as the program's code is to have them, and free to keep them.

    Each is an alias, unless its buffer was freed and a later task is to have the memory. Then it is
    a copy, with the same strides, that overlaps the other copies as the originals do.
    """

    __slots__ = ("_aliases", "_allocator", "_copies", "_originals", "arrays")

    def __init__(
        self, allocator: Allocator, arrays: Sequence[Any], watches: Sequence[Aliases | None]
    ) -> None:
        """`watches` has the `Aliases` of each array's lease, or None for what needs none."""
        self._allocator = allocator
        self._originals = arrays
        self._aliases: dict[int, Alias] = {}
        self._copies: dict[int, Array] = {}
        self.arrays = list(arrays)
        for position, aliases in enumerate(watches):
            if aliases is not None and position not in self._copies:
                self.arrays[position], base = allocator.alias(arrays[position])
                alias = aliases.add(base)
                if alias is None:
                    self._copy([at for at, each in enumerate(watches) if each is aliases])
                else:
                    self._aliases[position] = alias

    def take(self) -> list[Any]:
        """The arrays, which this then no longer keeps alive."""
        arrays, self.arrays = self.arrays, []
        return arrays

    def write_back(self, position: int) -> None:
        if position in self._copies:
            self._allocator.copy(self._originals[position], self._copies[position])

    def is_shared(self, position: int) -> bool:
        """Whether the code may still have an array over the original's memory."""
        alias = self._aliases.get(position)
        return position not in self._copies and (alias is None or alias() is not None)

    def _copy(self, positions: list[int]) -> None:
        copies = self._allocator.replicate([self._originals[at] for at in positions])
        for position, copy in zip(positions, copies, strict=True):
            self._copies[position] = copy
            self.arrays[position] = self._allocator.alias(copy)[0]


class Lending:
    """Calls a user's kernel, as `call(*arrays, out=...)`, on arrays that are `Lent`."""

    __slots__ = ("_allocator", "_call", "_watches", "_written")

    def __init__(
        self,
        call: Callable[..., Any],
        allocator: Allocator,
        watches: Sequence[Aliases | None],
        written: Sequence[int] = (),
    ) -> None:
        """`watches` is for the arrays and then the outputs. It also changes those `written`."""
        self._call = call
        self._allocator = allocator
        self._watches = watches
        self._written = written

    def __call__(self, *arrays: Any, out: Any) -> Any:
        outs = () if out is None else out if type(out) is tuple else (out,)
        lent, count = Lent(self._allocator, (*arrays, *outs), self._watches), len(arrays)
        given = lent.take()
        if outs:
            out = tuple(given[count:]) if type(out) is tuple else given[count]
        result = self._call(*given[:count], out=out)
        for position in (*self._written, *range(count, len(given))):
            lent.write_back(position)
        return result
