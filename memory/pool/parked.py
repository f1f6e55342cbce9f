"""Freed blocks whose users are slow to end.

A host that runs far ahead leaves thousands of these, and the pool asks about them at each
allocation, so no question here looks at more than the first block of a strand or of a size.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from millstream.memory.core import User
from millstream.memory.pool.blocks import Block

SEVERAL_STRANDS = object()


class _Entry(NamedTuple):
    """Stale once its ticket has gone. It doesn't hold the block, which holds a segment."""

    id: int  # The user's.
    ticket: int
    user: User


def strand_of(users: Sequence[User]) -> Hashable:
    """The strand that they are all on, or None if there are none."""
    strand = users[0].strand if users else None
    for user in users:
        if user.strand is not strand:
            return SEVERAL_STRANDS
    return strand


class Parked:
    def __init__(self) -> None:
        self._tickets: dict[Block, int] = {}
        self._blocks: dict[int, Block] = {}
        self._numbers = itertools.count()
        # Heaps. A block is under its latest user, and a strand's users end in the order of their
        # ids.
        self._by_strand: dict[Hashable, list[_Entry]] = {}
        self._by_size: dict[int, list[_Entry]] = {}
        self._reusable: dict[tuple[Hashable, int], dict[Block, None]] = {}
        self._filed = 0  # The entries made since the stale ones were last dropped, or kept then.

    def __iter__(self) -> Iterator[Block]:
        """The earlier a block's last user was submitted, the sooner it is likely to end."""
        return iter(sorted(self._tickets, key=lambda block: _latest(block).id))

    def add(self, block: Block) -> None:
        ticket = self._tickets[block] = next(self._numbers)
        self._blocks[ticket] = block
        user = _latest(block)
        entry = _Entry(user.id, ticket, user)
        heapq.heappush(self._by_strand.setdefault(user.strand, []), entry)
        heapq.heappush(self._by_size.setdefault(block.size, []), entry)
        self._reusable.setdefault((strand_of(block.users), block.size), {})[block] = None
        self._filed += 1

    def remove(self, block: Block) -> None:
        del self._blocks[self._tickets.pop(block)]
        key = strand_of(block.users), block.size
        del self._reusable[key][block]
        if not self._reusable[key]:
            del self._reusable[key]
        if self._filed > 2 * len(self._tickets):
            self._drop_stale()

    def take_own(self, strand: Hashable, size: int) -> Block | None:
        """A block of just this size, whose users are all on this strand."""
        blocks = self._reusable.get((strand, size))
        if blocks is None:
            return None
        block, _ = blocks.popitem()  # Unlike iteration, it never steps over deleted keys twice.
        blocks[block] = None
        self.remove(block)
        return block

    def take_soonest(self, size: int) -> Block | None:
        """Of the blocks that have `size` bytes, the one that is likely to be idle first."""
        firsts = []
        for each, heap in self._by_size.items():
            if each >= size:
                while heap and heap[0].ticket not in self._blocks:
                    heapq.heappop(heap)
                firsts += heap[:1]
        if not firsts:
            return None
        block = self._blocks[min(firsts).ticket]
        self.remove(block)
        return block

    def take_stirred(self) -> list[Block]:
        """The blocks whose latest user has ended. Others of their users may not have."""
        blocks = []
        for heap in [heap for heap in self._by_strand.values() if heap and heap[0].user.done]:
            while heap and heap[0].user.done:
                if block := self._blocks.get(heapq.heappop(heap).ticket):
                    blocks.append(block)
        for block in blocks:
            self.remove(block)
        return blocks

    def _drop_stale(self) -> None:
        self._filed = len(self._tickets)
        indexes: list[dict[Any, list[_Entry]]] = [self._by_strand, self._by_size]
        for heaps in indexes:
            for key, heap in list(heaps.items()):
                # A sorted list is a heap.
                heap[:] = sorted(entry for entry in heap if entry.ticket in self._blocks)
                if not heap:
                    del heaps[key]


def _latest(block: Block) -> User:
    return max(block.users, key=lambda user: user.id)
