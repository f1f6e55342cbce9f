"""Whether one asyncio task is waiting for another, which asyncio has no call to tell.

A future's callbacks lead to whatever its end would wake: a task that awaits it, or the future of a
`gather`, a `wait` or a task group. What can't be followed counts as not waiting, so the worst that
an unknown kind of callback can do is to leave a deadlock unreported.
"""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from millstream.streams.loop.bridge import Tie, always


class AsyncioBody:
    def __init__(self) -> None:
        self._task = asyncio.current_task()

    def tie(self) -> Tie | None:
        current = asyncio.current_task()
        return always if current is self._task else functools.partial(_wakes, current, self._task)


def _wakes(start: Any, goal: Any) -> bool:
    futures, seen = [start], {start}
    for future in futures:
        for callback, _ in getattr(future, "_callbacks", None) or ():
            for woken in _futures_in(callback):
                if woken is goal:
                    return True
                if woken not in seen and not woken.done():
                    seen.add(woken)
                    futures.append(woken)
    return False


def _futures_in(callback: Any) -> Iterator[asyncio.Future[Any]]:
    bound = getattr(callback, "__self__", None)
    if isinstance(bound, asyncio.Task):  # It is that task's wake-up.
        yield bound
        return
    held = [bound, *getattr(callback, "args", ())]
    for cell in getattr(callback, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            held.append(cell.cell_contents)
    for each in held:
        each = getattr(each, "_on_completed_fut", each)  # Of a task group whose block has ended.
        if isinstance(each, asyncio.Future) and not isinstance(each, asyncio.Task):
            yield each
