"""Buffers over memory that the caller owns."""

import attrs

from millstream.base.errors import UsageError
from millstream.base.native import Lock
from millstream.base.sites import Site, quote
from millstream.memory.buffer import Buffer
from millstream.memory.core import Lease, Owner, Storage, User
from millstream.memory.history.byteset import overlap
from millstream.memory.history.extents import Extents
from millstream.memory.history.footprints import Footprint
from millstream.memory.layout import Layout
from millstream.memory.pool.blocks import Block
from millstream.memory.pool.pool import After
from millstream.memory.read_only import WRAPPED
from millstream.memory.subclasses import check_plain

_CROWD = 32


@attrs.define(eq=False)
class _Claim:
    layout: Layout
    address: int  # Of its first element.
    site: Site
    storage: Storage
    footprint: Footprint = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.footprint = Footprint.of(self.layout, self.address)

    def covers(self, other: "_Claim") -> bool:
        mine, theirs = self.footprint, other.footprint
        if self.layout is other.layout and self.address == other.address:
            return True
        return not mine.period and mine.low <= theirs.low and theirs.high <= mine.high

    @property
    def users(self) -> list[User] | None:
        """Once its buffer is freed, the tasks that were unfinished."""
        return self.storage.last_users

    @property
    def lapsed(self) -> bool:
        return self.users is not None and all(user.done for user in self.users)


class _Claims:
    """The runtime orders tasks by allocation, so would miss a race between two wraps of a byte."""

    def __init__(self) -> None:
        self._claims: Extents[_Claim] = Extents()
        self._crowd = _CROWD
        self._lock = Lock()

    def predecessors(self, claim: _Claim) -> list[User]:
        """The tasks of freed buffers over the same memory. Raises if one is still live."""
        users: list[User] = []
        for other in self._lock.call(self._overlapping, claim):
            if other.users is None:
                raise UsageError(
                    f"This memory is wrapped already, at {quote(other.site)}. "
                    "Use that buffer or a view of it, or free() it first."
                )
            users += other.users
        return users

    def stake(self, claim: _Claim) -> None:
        """Its buffer comes after the predecessors, so it stands for those that it covers."""
        self._lock.call(self._stake, claim)

    def _stake(self, claim: _Claim) -> None:
        covered = [other for other in self._overlapping(claim) if claim.covers(other)]
        self._claims.add(claim)
        for other in covered:
            if other.users is not None:
                self._claims.remove(other)
        if len(self._claims) > self._crowd:
            self._unlapsed(list(self._claims))
            self._crowd = max(_CROWD, 2 * len(self._claims))

    def _overlapping(self, claim: _Claim) -> list[_Claim]:
        return [
            other
            for other in self._unlapsed(self._claims.meeting(claim.footprint))
            if overlap(claim.layout, other.layout, other.address - claim.address)
        ]

    def _unlapsed(self, claims: list[_Claim]) -> list[_Claim]:
        """Forgets the others."""
        kept = []
        for claim in claims:
            if claim.lapsed:
                self._claims.remove(claim)
            else:
                kept.append(claim)
        return kept


_claims = _Claims()


def wrap(owner: Owner, after: After, source: object, site: Site) -> Buffer:
    foreign = owner.allocator.adopt(source)
    check_plain(source)
    layout = foreign.layout
    storage = Storage(layout)
    claim = _Claim(layout, foreign.address - layout.low, site, storage)
    users = _claims.predecessors(claim)
    unfinished = foreign.unfinished()
    if users or unfinished:
        storage.wait_for(after(users, site, unfinished))
    span = layout.high - layout.low
    block = Block(foreign.segment, -layout.low, span, span)
    block.layout, block.site = layout, site
    block.array = owner.allocator.array(foreign.segment, block.offset, layout)
    lease = Lease(owner, None, block, storage)
    _claims.stake(claim)
    buffer = Buffer.over(lease)
    buffer.read_only = None if foreign.writable else WRAPPED
    return buffer
