"""The threads of anyio's `to_thread`, of which it tells an asyncio loop nothing.

Before anyio 4.17 each belongs to one loop. Since then, all loops share one pool of them.
"""

import sys
import threading
from typing import Any

_BACK_END = "anyio._backends._asyncio"


def is_worker(thread: threading.Thread | None) -> bool:
    return type(thread).__module__ == _BACK_END


def is_shared(worker: threading.Thread) -> bool:
    return not hasattr(worker, "loop")


def is_idle(thread: Any) -> bool:
    """Whether it is a worker that has no call."""
    return is_worker(thread) and not thread.queue.unfinished_tasks


def busy_workers() -> set[threading.Thread]:
    if _BACK_END not in sys.modules:
        return set()
    workers = filter(is_worker, threading.enumerate())
    return {each for each in workers if not (is_idle(each) or is_stopping(each))}


def dismiss(worker: Any) -> None:
    """One that belongs to a loop stops with its main task, which an abandoned run never ends."""
    if not (is_shared(worker) or is_stopping(worker)):
        worker.stop()


def is_stopping(worker: threading.Thread) -> bool:
    return getattr(worker, "stopping", False)
