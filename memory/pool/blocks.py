"""Suballocation: best fit, splitting and merging, as integer arithmetic."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

from millstream.memory.core import Aliases, BaseBlock
from millstream.memory.spec import ALIGNMENT, round_up


class Block(BaseBlock):
    """A stretch of a segment."""

    __slots__ = ("after", "aliases", "before", "idle", "offset", "segment_size", "size")

    def __init__(self, segment: Any, offset: int, size: int, segment_size: int) -> None:
        self.segment, self.offset, self.size = segment, offset, size
        self.segment_size = segment_size
        self.before: Block | None = None
        self.after: Block | None = None
        self.idle = False  # Whether it is in the free list.
        self.users = ()
        self.aliases: Sequence[Aliases] = ()  # Those of its owners that functions may still have.

    @property
    def whole(self) -> bool:
        return self.size == self.segment_size

    def split(self, size: int) -> "Block":
        """Keep the first `size` bytes, and return a block of the rest."""
        rest = Block(self.segment, self.offset + size, self.size - size, self.segment_size)
        rest.before, rest.after, rest.users = self, self.after, self.users
        rest.aliases = self.aliases
        if self.after is not None:
            self.after.before = rest
        self.after, self.size = rest, size
        return rest

    def absorb(self, following: "Block") -> None:
        self.size += following.size
        self.after = following.after
        if self.after is not None:
            self.after.before = self
        following.before = following.after = None

    def unlink(self) -> None:
        """Leave a hole in the segment."""
        if self.before is not None:
            self.before.after = None
        if self.after is not None:
            self.after.before = None
        self.before = self.after = None


def first_run(freed: Sequence[Block], size: int) -> list[Block]:
    """Adjacent blocks, each idle or among `freed`, that hold `size` bytes. Empty if none do."""
    unseen = set(freed)
    for start in freed:
        if start not in unseen:
            continue
        while start.before is not None and (start.before.idle or start.before in unseen):
            start = start.before
        run, total = [], 0
        block: Block | None = start
        while block is not None and (block.idle or block in unseen):
            unseen.discard(block)
            run.append(block)
            total += block.size
            if total >= size:
                return run
            block = block.after
    return []


class FreeList:
    """Idle blocks, no two of them adjacent."""

    def __init__(self) -> None:
        self._by_size: dict[int, dict[Block, None]] = {}
        self._sizes: list[int] = []
        self.nbytes = 0

    def __iter__(self) -> Iterator[Block]:
        """Largest first."""
        return iter([block for size in reversed(self._sizes) for block in self._by_size[size]])

    def add(self, block: Block) -> None:
        if block.after is not None and block.after.idle:
            self.remove(block.after)
            block.absorb(block.after)
        if (before := block.before) is not None and before.idle:
            self.remove(before)
            before.absorb(block)
            block = before
        block.idle = True
        self.nbytes += block.size
        block.users = ()
        block.layout = block.array = None
        if block.size not in self._by_size:
            self._by_size[block.size] = {}
            bisect.insort(self._sizes, block.size)
        self._by_size[block.size][block] = None

    def remove(self, block: Block) -> None:
        block.idle = False
        self.nbytes -= block.size
        peers = self._by_size[block.size]
        del peers[block]
        if not peers:
            del self._by_size[block.size]
            del self._sizes[bisect.bisect_left(self._sizes, block.size)]

    def take(self, size: int, largest_segment: int | None) -> Block | None:
        """Cut `size` bytes from the smallest block that has them, in a segment no larger."""
        for position in range(bisect.bisect_left(self._sizes, size), len(self._sizes)):
            if largest_segment is not None and self._sizes[position] > largest_segment:
                break
            peers = self._by_size[self._sizes[position]]
            # Unlike iteration, popitem doesn't step over the slots of deleted keys again and again.
            latest, _ = peers.popitem()
            peers[latest] = None
            for block in reversed(peers):
                if largest_segment is None or block.segment_size <= largest_segment:
                    self.remove(block)
                    if block.size > size:
                        self.add(block.split(size))
                    return block
        return None


def clusters_of(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int, list[int]]]:
    """Aligned ranges that cover the spans, each with the positions of the spans in it."""
    clusters: list[tuple[int, int, list[int]]] = []
    for position, (low, high) in sorted(enumerate(spans), key=lambda item: item[1]):
        start, stop = low // ALIGNMENT * ALIGNMENT, round_up(max(high, low + 1), ALIGNMENT)
        members = [position]
        if clusters and start < clusters[-1][1]:
            start, earlier_stop, members = clusters.pop()
            stop = max(stop, earlier_stop)
            members.append(position)
        clusters.append((start, stop, members))
    return clusters
