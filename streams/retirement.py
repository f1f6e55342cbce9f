"""Ending the threads that were set apart for a stream, once nothing can need them."""

import weakref

from millstream.base.locks import later
from millstream.streams.engine.node import Backlog
from millstream.streams.engine.roles import Executor


def retire_with(stream: object, backlog: Backlog, threads: Executor) -> None:
    """That is when the program has dropped the stream, and its tasks have ended."""

    def look() -> None:
        if not backlog.tasks:
            threads.retire()

    def watch() -> None:
        backlog.watchers.append(look)
        look()

    weakref.finalize(stream, later, watch).atexit = False
