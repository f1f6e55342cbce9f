"""The claim that buffers have on their memory."""

from typing import Any, Protocol

from millstream.memory.aliases import Aliases
from millstream.memory.blocks import Block
from millstream.memory.history import Storage


class Returns(Protocol):
    def append(self, lease: "Lease", /) -> None: ...


class Lease:
    """Shared by a buffer and its views, and by no task: when it goes, the memory is freed."""

    __slots__ = ("_returns", "aliases", "base", "block", "owner", "settled", "storage")

    def __init__(self, owner: Any, returns: Returns, block: Block | None, storage: Storage) -> None:
        self.block = block  # None while the size is unknown, and once the pool has it back.
        self._returns = returns
        self.storage = storage
        self.base = 0 if block is None else block.offset  # The storage's place in the segment.
        self.aliases: Aliases | None = None
        self.settled = False  # Whether it had its size from the start, and so no task changes it.
        self.owner = owner  # The device's context, or None once freed.

    def successor(self, owner: Any, block: Block) -> "Lease":
        """A lease on what this settled one has given up."""
        heir = Lease.__new__(Lease)
        heir._returns, heir.storage, heir.base = self._returns, self.storage, self.base
        heir.settled = True
        heir.block, heir.owner, heir.aliases = block, owner, None
        return heir

    def watch(self) -> Aliases | None:
        """The program's code is going to see the memory. None in a simulation of shapes alone."""
        if self.aliases is None and (self.block is None or self.block.segment is not None):
            self.aliases = Aliases()
        return self.aliases

    def free(self) -> None:
        # As a finalizer this runs on any thread, even inside the pool, so it may only append.
        if self.owner is not None:
            self.owner = None
            self._returns.append(self)

    def __del__(self) -> None:
        if self.block is not None:
            self.owner = None
            self._returns.append(self)
