"""Diverts the builtin methods in which one thread waits for another.

Those are `acquire` and `__enter__` of both kinds of lock, and `SimpleQueue.get`. Events, queues,
conditions and futures all come down to them. The diversion is inside each method, so it holds for
objects of any age, and for a bound method that somebody has kept.
"""

from _thread import LockType
from collections.abc import Callable

def divert(wait: Callable[[Callable[[], bool], float | None], bool | None]) -> None:
    """Until `restore`, a call that would block calls `wait(is_over, timeout)` instead.

    That returns True once `is_over()`, False on a timeout, and None to have the call really block.
    """

def restore() -> None: ...
def really_acquire(lock: LockType, blocking: bool, timeout: float, /) -> bool:
    """`lock.acquire`, with no diversion."""
