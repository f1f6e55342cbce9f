"""A short cut for a program that awaits one brief task after another.

Waking the loop through its selector costs more than all the rest of such a task, so the loop waits
a moment on a lock first. It stops trying when that fails, or when it has other things to do.
"""

import threading

from millstream.streams.node import Node

_SECONDS = 0.0002
_MOST_PASSES = 255


class Linger:
    def __init__(self) -> None:
        self.bell: threading.Lock | None = None  # Set while the loop waits on it.
        self.in_use = False  # From a wait that succeeds until its waiter has resumed.
        self._passes = self._passes_left = 0

    def wait(self, node: Node) -> bool:
        """Block the loop briefly, if that is likely to pay. Returns whether the task has ended."""
        work = node.work
        if self.in_use:  # There are several waiters, and one waking can do for them all.
            self._passes_left = _MOST_PASSES
        if work is None or work.light or node.lane.core.queued != 1:
            return False
        if self._passes_left:
            self._passes_left -= 1
            return False
        bell = threading.Lock()
        bell.acquire()
        self.bell = bell
        if not node.done:
            bell.acquire(timeout=_SECONDS)
        self.bell = None
        self._passes = 0 if node.done else min(2 * self._passes + 1, _MOST_PASSES)
        self._passes_left = self._passes
        return node.done

    def ring(self) -> None:
        """By one worker at a time, just before it sleeps, so that the loop finds the GIL free."""
        bell, self.bell = self.bell, None
        if bell is not None:
            bell.release()
