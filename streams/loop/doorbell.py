"""A cheaper way to wake an event loop than its own, where the system has one."""

import os
import sys

from millstream.streams.loop.inbox import EventFile

AVAILABLE = sys.platform == "linux" and hasattr(os, "eventfd")


class Doorbell(EventFile):
    """A file descriptor that is readable from `ring`, on any thread, until `answer`.

    It closes when the last reference goes, and so never under a thread that is ringing it. Only its
    loop keeps one for long, since a closed device may be kept, and with it the loop's bridge.
    """

    def __init__(self) -> None:
        super().__init__(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))

    def answer(self) -> None:
        try:
            os.eventfd_read(self.fd)
        except BlockingIOError:  # A forked child shares the descriptor, and may have been first.
            return
