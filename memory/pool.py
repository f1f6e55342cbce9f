"""The caching, stream-ordered memory pool.

A freed block may still have unfinished users. It waits in a bin, by its size and by the lane that
those users are on: that lane can have it again at once, since it runs in order anyway. Blocks move
to the free list, and merge, only when a bin misses and the pool would otherwise grow. Those still
in use then are parked.
"""

import gc
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import attrs

from millstream.base.errors import OutOfMemoryError
from millstream.base.sites import Site, quote
from millstream.base.units import size_text
from millstream.memory.allocator import Allocator, Array
from millstream.memory.blocks import Block, FreeList, first_run
from millstream.memory.history import Storage, User
from millstream.memory.lease import Lease
from millstream.memory.parked import Parked, lane_of
from millstream.memory.spec import ALIGNMENT, Layout, round_up
from millstream.tracing import records

After: TypeAlias = Callable[[Sequence[User], Site, Callable[[], None] | None], User]
"""Makes a user that ends after all the given ones, once it has run the action."""

_SEGMENT = 2 << 20  # The least that is asked of the system.
_SPARE = 64 << 20  # Cache that may be kept beyond twice the peak.
_MOST_BINS = 256


@attrs.frozen
class MemoryStatistics:
    """Sizes in bytes."""

    in_use: int  # By live buffers, each rounded up to 512.
    reserved: int  # That, and the cache.
    peak: int  # The most that was ever in use.
    limit: int
    buffers: int  # Live allocations.


class Pool:
    def __init__(
        self,
        owner: Any,
        allocator: Allocator,
        limit: int,
        *,
        after: After,
        origin: records.Origin,
        now: Callable[[], int],
    ) -> None:
        self.allocator = allocator
        self.limit = limit
        self._owner = owner
        self._after = after
        self._origin = origin
        self._now = now
        self._returns: deque[Lease] = deque()  # Appended to from anywhere, without the lock.
        # The loop's thread takes it for nearly all that follows; workers, for late outputs.
        # Reentrant, since a finalizer that the collector runs in here may ask for statistics.
        self._lock = threading.RLock()
        self._live: set[Block] = set()
        self._bins: dict[tuple[Hashable, int], list[Block]] = {}
        self._parked = Parked()
        self._free = FreeList()
        self._in_use = self._reserved = self._peak = 0

    def allocate(self, layout: Layout, lane: Hashable, site: Site, *, wait: bool = True) -> Lease:
        """Memory whose first user is to be a write of all of it on `lane`, if that isn't None.

        Unless `wait` is false, the memory may come with a wait for its last users.
        """
        storage = Storage(layout)
        with self._lock:
            block = self._take(layout, lane, site, storage if wait else None)
        return Lease(self._owner, self._returns, block, storage)

    def reallocate(self, layout: Layout, lane: Hashable, site: Site) -> Lease:
        """Like `allocate`, but `lane` may be None only on a device with no task unfinished.

        In a chain of small kernels, what was freed last is what is wanted next. It is then handed
        straight on, and as the pool's books don't change, that needs no lock.
        """
        try:
            freed = self._returns.pop()
        except IndexError:
            return self.allocate(layout, lane, site)
        block, storage = freed.block, freed.storage
        # The layout comes last, with no call after it during which a worker might `shrink` it.
        if block is None or not storage.renew(lane) or block.layout is not layout:
            self._returns.append(freed)
            return self.allocate(layout, lane, site)
        freed.block = None
        block.site = site
        return Lease(self._owner, self._returns, block, storage)

    def lease_unsized(self) -> Lease:
        """A lease whose size is yet to be known."""
        return Lease(self._owner, self._returns, None, Storage(None))

    def fill(self, lease: Lease, layout: Layout, site: Site) -> tuple[Any, int, Array]:
        """Give an unsized lease idle memory. Returns its segment, offset and array."""
        with self._lock:
            block = lease.block = self._take(layout, None, site, None)
            lease.base, lease.storage.layout = block.offset, layout
            if lease.owner is None:
                self._returns.append(lease)  # It was freed when there was nothing to return.
                self._collect_returns()
            return block.segment, block.offset, block.array

    def shrink(self, lease: Lease, layout: Layout) -> None:
        """Take back the end of a filled lease, which its producer didn't need."""
        with self._lock:
            block = lease.block
            if block is None:
                return
            block.layout = lease.storage.layout = layout
            block.array = self.allocator.array(block.segment, block.offset, layout)
            if layout.padded < block.size:
                self._count(layout.padded - block.size)
                self._free.add(block.split(layout.padded))

    def carve(self, lease: Lease, spans: Sequence[tuple[int, int]]) -> list[Lease]:
        """Free a lease but for these byte ranges of its storage. Returns a lease for each."""
        with self._lock:
            rest, lease.block = lease.block, None
            assert rest is not None
            site, storage, base = rest.site, lease.storage, lease.base
            storage.shared = True
            self._live.remove(rest)
            self._count(-rest.size)
            rest.layout = rest.array = None
            earlier = rest.users
            leases: dict[int, Lease] = {}
            for start, stop, members in _clusters(spans):
                assert rest is not None
                if base + start > rest.offset:
                    gap, rest = rest, rest.split(base + start - rest.offset)
                    self._bin(gap, [*earlier, *_users_of(gap, base, storage)])
                kept = rest
                rest = kept.split(stop - start) if stop - start < kept.size else None
                kept.site = site
                self._live.add(kept)
                self._count(kept.size)
                part = Lease(self._owner, self._returns, kept, storage)
                part.base = base
                leases.update(dict.fromkeys(members, part))
            if rest is not None:
                self._bin(rest, [*earlier, *_users_of(rest, base, storage)])
            lease.free()
            return [leases[position] for position in range(len(spans))]

    def owns(self, block: Block) -> bool:
        return block in self._live

    def trim(self) -> None:
        with self._lock:
            self._collect_returns()
            self._merge_bins()
            self._release_idle(down_to=0)
            self._count(0)

    def statistics(self) -> MemoryStatistics:
        with self._lock:
            self._collect_returns()
            live = len(self._live)
            return MemoryStatistics(self._in_use, self._reserved, self._peak, self.limit, live)

    def _take(self, layout: Layout, lane: Hashable, site: Site, waiter: Storage | None) -> Block:
        if self._returns:
            self._collect_returns()
        size = layout.padded
        key = (None, size)
        if lane is not None and (lane, size) in self._bins:
            key = (lane, size)  # type: ignore[assignment]
        blocks = self._bins.get(key)
        if blocks is None:
            block = (
                self._parked.take_own(lane, size)
                or self._find(size, site, waiter)
                or self._last_resort(layout, site, waiter)
            )
        else:
            block = blocks.pop()
            if not blocks:
                del self._bins[key]
        if block.layout is not layout:
            block.layout = layout
            block.array = self.allocator.array(block.segment, block.offset, layout)
        block.site = site
        self._live.add(block)
        self._count(size)
        return block

    def _count(self, change: int) -> None:
        self._in_use += change
        if self._in_use > self._peak:
            self._peak = self._in_use
        for log in records.active:
            log.memory.append((self._origin, self._now(), self._in_use, self._reserved))

    def _collect_returns(self) -> None:
        while self._returns:
            try:
                lease = self._returns.popleft()
            except IndexError:  # `reallocate` takes no lock, and has just had it.
                return
            block, lease.block = lease.block, None
            if block is None:
                continue
            storage = lease.storage
            users = _users_of(block, lease.base, storage)
            if block.users and storage.writer is None:
                users += block.users  # No write came that would have implied the earlier users.
            if not storage.shared:
                storage.dissolve()
            self._live.remove(block)
            self._count(-block.size)
            self._bin(block, users)

    def _bin(self, block: Block, users: Sequence[User]) -> None:
        block.users = users
        self._bins.setdefault((lane_of(users), block.size), []).append(block)

    def _merge_bins(self) -> None:
        """Move each block whose users have ended to the free list, and park the others."""
        bins, self._bins = self._bins, {}
        for blocks in (*bins.values(), self._parked.take_stirred()):
            for block in blocks:
                block.users = [user for user in block.users if not user.done]
                (self._parked if block.users else self._free).add(block)

    def _find(self, size: int, site: Site, waiter: Storage | None) -> Block | None:
        if len(self._bins) <= _MOST_BINS and (block := self._free.take(size)):
            return block
        self._merge_bins()
        if block := self._free.take(size) or self._grow(size):
            return block
        return None if waiter is None else self._queue_behind_users(size, site, waiter)

    def _grow(self, size: int) -> Block | None:
        # Nothing idle fits. Without this, ever larger requests would fill the limit with cache.
        self._release_idle(2 * max(self._peak, size) + _SPARE - size, whole_only=True)
        if self._reserved + size > self.limit:
            if self._reserved - self._free.nbytes + size > self.limit:
                return None
            self._release_idle(self.limit - size)
        room = (self.limit - self._reserved) // ALIGNMENT * ALIGNMENT
        block = self._reserve(min(max(size, _SEGMENT), room)) if size <= room else None
        if block is not None and block.size > size:
            self._free.add(block.split(size))
        return block

    def _reserve(self, size: int) -> Block | None:
        try:
            segment = self.allocator.reserve(size)
        except MemoryError:
            return None
        self._reserved += size
        return Block(segment, 0, size, size)

    def _release_idle(self, down_to: int, *, whole_only: bool = False) -> None:
        if self._reserved <= down_to:
            return
        parts_too = self.allocator.can_discard and not whole_only
        for block in sorted(self._free, key=lambda block: not block.whole):
            if self._reserved > down_to and (block.whole or parts_too):
                self._free.remove(block)
                self._strike_off(block)
                self.allocator.discard(block.segment, block.offset, block.size)

    def _strike_off(self, block: Block) -> None:
        block.unlink()
        self._reserved -= block.size

    def _queue_behind_users(self, size: int, site: Site, waiter: Storage) -> Block | None:
        """At the limit: take freed blocks that are still in use, and wait for their users."""
        block = self._parked.take_soonest(size)
        if block is None and not self.allocator.can_discard:
            block = self._join(size)
        if block is None:
            return self._trade(size, site, waiter)
        if block.size > size:
            block.layout = None
            self._parked.add(block.split(size))
        waiter.writer = self._after(block.users, site, None)
        return block

    def _join(self, size: int) -> Block | None:
        """Make one block, with all their users, of neighbours that are each freed or idle."""
        run = first_run(list(self._parked), size)
        if not run:
            return None
        users = {user: None for block in run for user in block.users}
        for block in run:
            (self._free if block.idle else self._parked).remove(block)
        joined = run[0]
        for block in run[1:]:
            joined.absorb(block)
        joined.users, joined.layout = list(users), None
        return joined

    def _trade(self, size: int, site: Site, waiter: Storage) -> Block | None:
        """Swap scattered blocks for a segment that isn't touched until they have been released."""
        self._release_idle(down_to=0)
        lacking = self._reserved + size - self.limit
        traded = []
        for block in self._parked:
            if lacking > 0 and (block.whole or self.allocator.can_discard):
                traded.append(block)
                lacking -= block.size
        fresh = self._reserve(size) if lacking <= 0 else None
        if fresh is None:
            return None
        for block in traded:
            self._parked.remove(block)
            self._strike_off(block)

        def release() -> None:
            for block in traded:
                self.allocator.discard(block.segment, block.offset, block.size)

        users = [user for block in traded for user in block.users]
        waiter.writer = self._after(users, site, release)
        return fresh

    def _last_resort(self, layout: Layout, site: Site, waiter: Storage | None) -> Block:
        if layout.padded <= self.limit:
            gc.collect()
            self.trim()
            if block := self._find(layout.padded, site, waiter):
                return block
        raise OutOfMemoryError(self._report(layout, late=waiter is None))

    def _report(self, layout: Layout, *, late: bool) -> str:
        largest_free = max((block.size for block in self._free), default=0)
        lines = [
            f"No room for {layout} ({size_text(layout.nbytes)}) under the memory limit of "
            f"{size_text(self.limit)}: {size_text(self._in_use)} live, "
            f"{size_text(self._reserved - self._in_use)} cached, "
            f"largest free block {size_text(largest_free)}."
        ]
        biggest = sorted(self._live, key=lambda block: -block.size)[:5]
        if biggest:
            lines.append(f"The biggest of {len(self._live)} live buffers:")
        for block in biggest:
            made = quote(block.site) if block.site else ""
            lines.append(f"  {size_text(block.size):>10}  {block.layout or 'part'}  {made}")
        lines.append("Drop or free() the buffers that you no longer need, or raise memory_limit.")
        if late:
            lines.append(
                "An output of unknown shape can't wait for memory that queued tasks still use: "
                "stream.throttle() keeps fewer of them queued."
            )
        return "\n".join(lines)


def _users_of(block: Block, base: int, storage: Storage) -> list[User]:
    """The storage's unfinished users, as far as they concern this block of it."""
    if not storage.shared:
        return storage.unfinished()
    return storage.unfinished_within(block.offset - base, block.offset - base + block.size)


def _clusters(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int, list[int]]]:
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
