"""Shared memory. Python's `mmap` holds a descriptor for each mapping, and the GIL as it copies."""

from typing import final

from typing_extensions import Buffer

@final
class Arena:
    """A file's first `size` bytes, mapped for as long as this or any view of it is alive."""

    size: int
    views: int  # How many buffers it has exported, which have yet to be released.
    def __init__(self, descriptor: int, size: int) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def copy(target: Buffer, source: Buffer) -> int:
    """Copy all of `source` to the start of `target`, without the GIL. Returns the bytes copied."""

def current_core() -> int:
    """The number of the CPU that this thread is on, or -1 where the system doesn't tell."""
