"""Ending the threads or processes that a stream has been given, once nothing can need them."""

import weakref
from collections.abc import Callable

from millstream.base.native import later
from millstream.streams.engine.core import Lane


def retire_with(stream: object, lane: Lane, retire: Callable[[], object]) -> None:
    """That is when the program has dropped the stream, and its tasks have ended.

    `retire` is called on any thread, and perhaps twice.
    """

    def look() -> None:
        if not lane.tasks:
            retire()

    def watch() -> None:
        lane.watchers.append(look)
        look()

    weakref.finalize(stream, later, watch).atexit = False
