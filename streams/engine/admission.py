"""Who may use a device: which process, which thread, and until when."""

import os
from collections.abc import Callable

from millstream.base import native
from millstream.base.errors import ClosedError, UsageError
from millstream.streams.engine.node import Node


class Admission:
    """Made on the loop's thread, which alone changes it."""

    def __init__(self) -> None:
        self.is_open = True
        self.stranded = False  # It has ended, with tasks that never may: none can be waited for.
        self.forsaken = False  # And those who were waiting for them have been told so.
        self._pid = os.getpid()
        self._home = native.thread_id()
        self._submitter = self._home  # The thread that may submit without more ado, or else 0.
        self._admits: Callable[[], bool] | None = None  # Which calls may, while it is closing.
        self._why_closed: str | None = None

    def is_home(self) -> bool:
        """Whether this is the thread of the device's loop."""
        return native.thread_id() == self._home

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("This device was opened before a fork. Open a new one in the child.")

    def check_thread(self) -> None:
        if native.thread_id() != self._submitter:
            self.check_process()
            if not self.is_home():
                raise UsageError(
                    "A device belongs to the thread of its event loop. "
                    "From another thread, use stream.submit_threadsafe()."
                )

    def check_open(self) -> None:
        if native.thread_id() != self._submitter:
            self.check_thread()
            if self._admits is None or not self._admits():
                raise ClosedError(
                    self._why_closed
                    or "The device is closed. Use it inside its `async with` block."
                )

    def call_as_worker(self, function: Callable[[Node], object], node: Node) -> object:
        """For an executor that has no threads: refuse `function` what a worker may not do."""
        home, submitter = self._home, self._submitter
        self._home = self._submitter = 0
        try:
            return function(node)
        finally:
            self._home, self._submitter = home, submitter if self.is_open else 0

    def restrict(self, admits: Callable[[], bool]) -> None:
        """From now on, take a task only if `admits()`."""
        if self.is_open:
            self._admits, self._submitter = admits, 0

    def close(self, reason: str | None = None) -> None:
        """Take no more tasks. `reason` is for those who try, if its owner has not closed it."""
        self._why_closed = reason or self._why_closed
        self._admits, self._submitter, self.is_open = None, 0, False

    def strand(self) -> None:
        """Its unfinished tasks may never end."""
        self.stranded = True
