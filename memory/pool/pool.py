"""The caching, stream-ordered memory pool.

A freed block may still have unfinished users. It waits in a bin, by its size and by the strand that
those users are on: that strand can have it again at once, since it runs in order anyway. Blocks
move to the free list, and merge, only when a bin misses and the pool would otherwise grow. Those
still in use then are parked. A block that the program still has an array over is withheld from all
that.
"""

import functools
import gc
import operator
from collections.abc import Callable, Hashable, Sequence
from threading import get_ident
from typing import Any, TypeAlias

import numpy as np

from millstream.base.errors import OutOfMemoryError
from millstream.base.native import Lock, inside
from millstream.base.sites import Site
from millstream.memory.allocator import Allocator, Wait
from millstream.memory.core import Lease, Returns, Storage, User
from millstream.memory.history.footprints import Footprint
from millstream.memory.layout import Layout, layout_of
from millstream.memory.pool.blocks import Block, FreeList, clusters_of, first_run
from millstream.memory.pool.parked import Parked, strand_of
from millstream.memory.pool.reports import MemoryStatistics, no_room
from millstream.memory.spec import ALIGNMENT, has_padding
from millstream.tracing.record import records

After: TypeAlias = Callable[[Sequence[User], Site, Callable[[], None] | None], User]
"""Makes a user that ends after all the given ones, once it has run the action."""

_Waits: TypeAlias = list[tuple[Sequence[User], Callable[[], None] | None]] | None
"""Where the pool notes what a block's next owner must wait for. None if that can't wait."""

_SEGMENT = 2 << 20  # The least that is asked of the system.
_SPARE = 64 << 20  # Cache that may be kept beyond twice the peak.
_MOST_BINS = 256
_FEW_WITHHELD = 32
_LIMIT_PER_ROOMY = 256 << 20  # 256 times the largest block that has room to spare.
_BYTE = np.dtype("uint8")
_size = operator.attrgetter("size")


class Pool:
    reuses = True
    """Whether a launch may take its output's memory straight from `returns`."""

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
        self._thread = get_ident()  # The loop's.
        # Freed leases, which any thread adds to. A launch may take one back, for its output.
        self.returns = Returns()
        self._unready: Callable[[Any], Wait | None] | None = getattr(allocator, "unready", None)
        self._last_unready: list[User] = []  # See `_await_segment`. The loop's thread only.
        # For the rest. The loop's thread takes it, and workers do for outputs of dynamic shape.
        self._lock = Lock(self._forget_cache)
        self._live: set[Block] = set()
        self._roomy: set[Block] = set()  # Those of them that are larger than their buffers need.
        self._returned_parts: list[Lease] = []  # Left for the loop's thread to collect.
        self._bins: dict[tuple[Hashable, int], list[Block]] = {}
        self._parked = Parked()
        self._withheld: list[Block] = []
        self._most_withheld = _FEW_WITHHELD  # With more, they are looked at again.
        self._free = FreeList()
        self._in_use = self._reserved = self._peak = 0
        self._refusal: MemoryError | None = None  # The system's, of the latest segment asked for.

    def allocate(
        self, layout: Layout, strand: Hashable, site: Site, wait: bool = True, spared_size: int = 0
    ) -> Lease:
        """Memory whose first user is to be a write of all of it on `strand`, if that isn't None.

        Unless `wait` is false, the memory may come with a wait for its last users.

        A few freed results of up to `spared_size` bytes are left in `returns`. Otherwise a loop
        with results of two sizes would come here for each. Pass it only with room to spare.
        """
        lease = Lease(self._owner, self.returns, None, Storage(layout))
        self._provide(lease, layout, strand, site, wait, spared_size)
        lease.settled = True
        return lease

    def shrink(self, lease: Lease, layout: Layout) -> None:
        """Take back the end of a lease, which its producer didn't need."""
        self._lock.call(self._shrink, lease, layout)

    def carve(self, lease: Lease, spans: Sequence[tuple[int, int]]) -> list[Lease]:
        """Free a lease but for these byte ranges of its storage. Returns a lease for each."""
        parts = self._lock.call(self._carve, lease, spans)
        lease.free()
        return parts

    def has_room_to_spare(self, layout: Layout) -> bool:
        """Whether the limit is so far off that this buffer may have more memory than it needs."""
        return len(self._roomy) < (self.limit - self._in_use - layout.padded) // _LIMIT_PER_ROOMY

    def note_roomy(self, block: Block) -> None:
        self._roomy.add(block)

    def owns(self, block: Block | None) -> bool:
        return block in self._live

    def trim(self) -> None:
        if not inside():
            self._lock.call(self._trim)

    def statistics(self) -> MemoryStatistics:
        if not inside():
            self._lock.call(self._collect_returns)
        return self._lock.call(self._figures)

    def biggest(self, count: int) -> list[Block]:
        """The largest live blocks."""
        return sorted(self._live.copy(), key=_size, reverse=True)[:count]

    def _provide(
        self, lease: Lease, layout: Layout, strand: Hashable, site: Site, wait: bool, spared: int
    ) -> Block:
        if inside():
            # This is a finalizer or a signal handler, and the books may be in mid-change.
            size = layout.padded
            fresh = Block(self.allocator.reserve(size), 0, size, size)
            self._await_segment(fresh, site, None)
            return self._assign(lease, fresh, layout)
        waits: _Waits = [] if wait else None
        block = self._lock.call(self._take, lease, layout, strand, site, waits, spared)
        if block is None:
            self._refusal = None
            if layout.padded <= self.limit:
                gc.collect()
                self.trim()
                block = self._lock.call(self._take, lease, layout, strand, site, waits, 0)
        if block is None:
            raise OutOfMemoryError(self._lock.call(self._report, layout, wait)) from self._refusal
        self._await_segment(block, site, waits)
        if layout.dtype.names is not None and has_padding(layout.dtype):
            self._wipe(block, waits)
        if waits:
            earlier: list[User] = []
            for users, action in waits:
                earlier = [self._after([*users, *earlier], site, action)]
            lease.storage.wait_for(earlier[0])
        return block

    def _wipe(self, block: Block, waits: _Waits) -> None:
        """No op writes a structured dtype's padding, so an earlier buffer's bytes would stay."""
        raw = self.allocator.array(block.segment, block.offset, layout_of((block.size,), _BYTE))
        wipe = functools.partial(self.allocator.zero, raw)
        if waits is None:
            wipe()
        else:
            waits.append((block.users, wipe))

    def _await_segment(self, block: Block, site: Site, waits: _Waits) -> None:
        """A GPU's new segment may have users outside the pool. Its owners wait, not the loop."""
        unready = None if self._unready is None else self._unready(block.segment)
        if unready is None:
            return
        if waits is None:
            unready()
        else:
            # One after another, so that together they hold one worker.
            self._last_unready = [self._after(self._last_unready, site, unready)]
            waits.append((self._last_unready, None))

    # All below runs under the lock.

    def _take(
        self, lease: Lease, layout: Layout, strand: Hashable, site: Site, waits: _Waits, spared: int
    ) -> Block | None:
        self._collect_returns(spared)
        size = layout.padded
        block = (
            self._take_binned(strand, size)
            or self._parked.take_own(strand, size)
            or self._find(size, waits)
        )
        if block is None:
            return None
        self._assign(lease, block, layout)
        self._live.add(block)
        self._count(size)
        block.site = site
        return block

    def _assign(self, lease: Lease, block: Block, layout: Layout) -> Block:
        if block.layout is not layout or block.array is None:
            block.array = self.allocator.array(block.segment, block.offset, layout)
            block.layout = layout
        lease.base = block.offset
        lease.block = block
        return block

    def _take_binned(self, strand: Hashable, size: int) -> Block | None:
        key = (strand, size) if (strand, size) in self._bins else (None, size)
        blocks = self._bins.get(key)
        if blocks is None:
            return None
        if len(blocks) == 1:
            del self._bins[key]
        return blocks.pop()

    def _shrink(self, lease: Lease, layout: Layout) -> None:
        block = lease.block
        if block is None:
            return
        lease.storage.layout = layout
        self._assign(lease, block, layout)
        if layout.padded < block.size and not (lease.aliases and lease.aliases.exist()):
            self._count(layout.padded - block.size)
            self._free.add(block.split(layout.padded))

    def _carve(self, lease: Lease, spans: Sequence[tuple[int, int]]) -> list[Lease]:
        rest, lease.block = lease.block, None
        assert rest is not None
        site, storage, base = rest.site, lease.storage, lease.base
        storage.shared = True
        self._live.remove(rest)
        self._roomy.discard(rest)
        self._count(-rest.size)
        rest.layout = rest.array = None
        earlier = rest.users
        _pass_aliases(lease, rest)
        leases: dict[int, Lease] = {}
        for start, stop, members in clusters_of(spans):
            assert rest is not None
            if base + start > rest.offset:
                gap, rest = rest, rest.split(base + start - rest.offset)
                self._bin(gap, [*earlier, *_users_of(gap, base, storage)])
            kept = rest
            rest = kept.split(stop - start) if stop - start < kept.size else None
            kept.site = site
            part = Lease(self._owner, self.returns, kept, storage)
            part.base = base
            self._live.add(kept)
            self._count(kept.size)
            leases.update(dict.fromkeys(members, part))
        if rest is not None:
            self._bin(rest, [*earlier, *_users_of(rest, base, storage)])
        return [leases[position] for position in range(len(spans))]

    def _figures(self) -> MemoryStatistics:
        return MemoryStatistics(
            self._in_use, self._reserved, self._peak, self.limit, len(self._live)
        )

    def _trim(self) -> None:
        self._collect_returns()
        self._merge_bins()
        for block in self._withheld:  # Their memory now belongs to the arrays.
            self._strike_off(block)
        self._withheld = []
        self._release_idle(down_to=0)
        self._count(0)

    def _forget_cache(self) -> None:
        """After an interrupted change, the books may show a byte in two places. So keep only the
        live blocks. A segment goes back to the system once nothing uses it."""
        self._bins, self._parked, self._withheld, self._free = {}, Parked(), [], FreeList()
        for block in self._live:
            block.before = block.after = None
            block.segment_size = block.size
        self._in_use = self._reserved = sum([block.size for block in self._live])

    def _count(self, change: int) -> None:
        self._in_use += change
        if self._in_use > self._peak:
            self._peak = self._in_use
        for log in records.active:
            log.memory.append((self._origin, self._now(), self._in_use, self._reserved))

    def _collect_returns(self, spared_size: int = 0) -> None:
        while (lease := self.returns.take(spared_size)) is not None:
            if lease.storage.shared:  # Its history is still in use, for the other parts.
                self._returned_parts.append(lease)
            else:
                self._collect(lease)
                lease.storage.dissolve()
        if self._returned_parts and get_ident() == self._thread:
            for lease in self._returned_parts:
                self._collect(lease)
            self._returned_parts.clear()

    def _collect(self, lease: Lease) -> None:
        block = lease.block
        if block is not None and block in self._live:
            users = _users_of(block, lease.base, lease.storage)
            if lease.storage.writer is None and block.users:
                users += block.users  # No write came that would have implied the earlier users.
            self._live.remove(block)
            self._roomy.discard(block)
            lease.block = None
            self._count(-block.size)
            if lease.aliases is not None:
                _pass_aliases(lease, block)
            self._bin(block, users)

    def _bin(self, block: Block, users: Sequence[User]) -> None:
        block.users = users
        if block.aliases:
            block.aliases = [each for each in block.aliases if each.remain()]
        if block.aliases:
            self._withheld.append(block)
        else:
            self._bins.setdefault((strand_of(users), block.size), []).append(block)

    def _merge_bins(self) -> None:
        """Move each block whose users have ended to the free list, and park the others."""
        withheld, self._withheld = self._withheld, []
        for block in withheld:
            self._bin(block, block.users)
        self._most_withheld = _FEW_WITHHELD + 2 * len(self._withheld)
        bins, self._bins = self._bins, {}
        for blocks in (*bins.values(), self._parked.take_stirred()):
            for block in blocks:
                block.users = [user for user in block.users if not user.done]
                (self._parked if block.users else self._free).add(block)

    def _find(self, size: int, waits: _Waits) -> Block | None:
        # A segment that can only go back whole is spared much smaller buffers, which would pin it.
        most = None if self.allocator.can_discard else max(_SEGMENT, 2 * size)
        is_tidy = len(self._bins) <= _MOST_BINS and len(self._withheld) <= self._most_withheld
        if is_tidy and (block := self._free.take(size, most)):
            return block
        self._merge_bins()
        if block := self._free.take(size, most) or self._grow(size) or self._free.take(size, None):
            return block
        return None if waits is None else self._queue_behind_users(size, waits)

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
        except MemoryError as error:
            self._refusal = error.with_traceback(None)  # Whose frames would keep a lease.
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

    def _queue_behind_users(self, size: int, waits: list[Any]) -> Block | None:
        """At the limit: take freed blocks that are still in use, and wait for their users."""
        block = self._parked.take_soonest(size)
        if block is None and not self.allocator.can_discard:
            block = self._join(size)
        if block is None:
            return self._trade(size, waits)
        if block.size > size:
            block.layout = None
            self._parked.add(block.split(size))
        waits.append((block.users, None))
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

    def _trade(self, size: int, waits: list[Any]) -> Block | None:
        """Swap scattered blocks for a segment that isn't touched until they have been released."""
        self._release_idle(down_to=0)
        lacking = self._reserved + size - self.limit
        traded = []
        for block in (*self._parked, *self._withheld):
            if lacking > 0 and (block.whole or self.allocator.can_discard or block.aliases):
                traded.append(block)
                lacking -= block.size
        fresh = self._reserve(size) if lacking <= 0 else None
        if fresh is None:
            return None
        for block in traded:
            (self._withheld if block.aliases else self._parked).remove(block)
            self._strike_off(block)

        def release() -> None:
            for block in traded:
                if not any(each.remain() for each in block.aliases):
                    self.allocator.discard(block.segment, block.offset, block.size)

        users = [user for block in traded for user in block.users]
        waits.append((users, release))
        return fresh

    def _report(self, layout: Layout, could_wait: bool) -> str:
        return no_room(
            layout,
            self._figures(),
            self.biggest(5),
            largest_free=max((block.size for block in self._free), default=0),
            was_refused=self._refusal is not None,
            could_wait=could_wait,
        )


def _pass_aliases(lease: Lease, block: Block) -> None:
    if lease.aliases is not None and lease.aliases.remain():
        block.aliases = (*block.aliases, lease.aliases)


def _users_of(block: Block, base: int, storage: Storage) -> list[User]:
    """The storage's unfinished users, as far as they concern this block of it."""
    if not storage.shared:
        return storage.unfinished()
    start = block.offset - base
    return storage.unfinished(Footprint.between(start, start + block.size))
