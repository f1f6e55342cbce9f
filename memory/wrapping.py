"""Buffers over memory that the caller owns."""

import threading
from typing import Any

import attrs

from millstream.base.errors import UsageError
from millstream.base.sites import Site, quote
from millstream.memory.allocator import Allocator
from millstream.memory.blocks import Block
from millstream.memory.buffer import Buffer
from millstream.memory.byteset import overlap
from millstream.memory.history import Storage
from millstream.memory.lease import Lease
from millstream.memory.pool import After
from millstream.memory.spec import Layout


@attrs.define(eq=False)
class _Claim:
    layout: Layout
    address: int  # Of its first element.
    site: Site
    users: list[Any] | None = None  # Once it is freed, its tasks that were unfinished.

    def append(self, lease: Lease) -> None:
        """As the place that the lease returns to."""
        self.users = lease.storage.unfinished()
        lease.storage.dissolve()
        lease.block = None


# The runtime orders tasks by allocation, so it would miss a race between two wraps of one memory.
_claims: list[_Claim] = []
_lock = threading.RLock()


@attrs.frozen
class Wrapped:
    _owner: Any
    _allocator: Allocator
    _after: After

    def wrap(self, source: object, site: Site) -> Buffer:
        foreign = self._allocator.adopt(source)
        layout = foreign.layout
        storage = Storage(layout)
        claim = _Claim(layout, foreign.address - layout.low, site)
        with _lock:
            users = _users_of(claim)
            _claims.append(claim)
        unfinished = foreign.unfinished()
        if users or unfinished:
            storage.writer = self._after(users, site, unfinished)
        span = layout.high - layout.low
        block = Block(foreign.segment, -layout.low, span, span, layout=layout, site=site)
        block.array = self._allocator.array(foreign.segment, block.offset, layout)
        lease = Lease(self._owner, claim, block, storage)
        lease.writable = foreign.writable
        return Buffer._over(lease)


def _users_of(claim: _Claim) -> list[Any]:
    """The unfinished tasks of freed buffers over the same memory. Raises if one is still live."""
    users: list[Any] = []
    _claims[:] = [
        other
        for other in _claims
        if other.users is None or not all(user.done for user in other.users)
    ]
    for other in _claims:
        if overlap(claim.layout, other.layout, other.address - claim.address):
            if other.users is None:
                raise UsageError(
                    f"This memory is wrapped already, at {quote(other.site)}. "
                    "Use that buffer or a view of it, or free() it first."
                )
            users += other.users
    return users
