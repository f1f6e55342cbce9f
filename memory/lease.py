"""The claim that buffers have on their memory."""

from typing import Any, Protocol

from millstream.memory.blocks import Block
from millstream.memory.history import Storage


class Returns(Protocol):
    def append(self, lease: "Lease", /) -> None: ...


class Lease:
    """Shared by a buffer and its views, and by no task: when it goes, the memory is freed."""

    __slots__ = ("_returns", "base", "block", "owner", "storage", "writable")

    def __init__(self, owner: Any, returns: Returns, block: Block | None, storage: Storage) -> None:
        self.owner = owner  # The device, or None once freed: one test tells that it is usable.
        self.block = block  # None while the size is unknown, and once the pool has it back.
        self.storage = storage
        self.base = 0 if block is None else block.offset  # The storage's place in the segment.
        self.writable = True
        self._returns = returns

    def free(self) -> None:
        # As a finalizer this runs on any thread, even inside the pool, so it may only append.
        if self.owner is not None:
            self.owner = None
            self._returns.append(self)

    __del__ = free
