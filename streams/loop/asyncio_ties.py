"""Whether one asyncio task is waiting for another, which asyncio has no call to tell.

A suspended task waits for a future, which may be another task or a `gather`. Or it is inside a call
such as `asyncio.wait`, or at the end of a task group, whose frame has the tasks. What can't be
followed counts as not waiting, so the worst that it can do is to leave a deadlock unreported.
"""

import asyncio
import functools
from collections.abc import Iterator
from typing import Any

from millstream.streams.loop.bridge import Tie, always

_LIBRARIES = ("asyncio.", "anyio.")


class AsyncioBody:
    def __init__(self) -> None:
        self._task = asyncio.current_task()

    def tie(self) -> Tie | None:
        current = asyncio.current_task()
        return always if current is self._task else functools.partial(_awaits, self._task, current)


def _awaits(start: object, goal: object) -> bool:
    futures, seen = [start], {start}
    for future in futures:
        for other in _awaited_by(future):
            if other is goal:
                return True
            if isinstance(other, asyncio.Future) and other not in seen and not other.done():
                seen.add(other)
                futures.append(other)
    return False


def _awaited_by(future: Any) -> Iterator[object]:
    yield from getattr(future, "_children", ())
    if (waiter := getattr(future, "_fut_waiter", None)) is None:
        return
    yield waiter
    coroutine = future.get_coro()
    while hasattr(inner := getattr(coroutine, "cr_await", None), "cr_frame"):
        coroutine = inner
    frame = getattr(coroutine, "cr_frame", None)
    if frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        for value in frame.f_locals.values():
            tasks = getattr(value, "_tasks", value)  # Those of a task group.
            yield from tasks if isinstance(tasks, set) else [tasks]
