"""Ending the threads that were set apart for a stream, once nothing can need them."""

import weakref

from millstream.base.native import later
from millstream.streams.engine.core import Lane


def retire_with(stream: object, lane: Lane) -> None:
    """That is when the program has dropped the stream, and its tasks have ended."""

    def look() -> None:
        if not lane.tasks:
            lane.executor.retire()

    def watch() -> None:
        lane.watchers.append(look)
        look()

    weakref.finalize(stream, later, watch).atexit = False
