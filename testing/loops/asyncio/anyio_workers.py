"""The threads of anyio's `to_thread`, of which it tells an asyncio loop nothing.

Before anyio 4.17 each belongs to one loop. Since then, all loops share one pool of them. Either
way a call comes through the worker's queue, as a tuple that begins with the context to run it in.
"""

import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any

from millstream.testing.loops.asyncio.lockstep import Lockstep


def is_worker(thread: threading.Thread) -> bool:
    return type(thread).__module__ == "anyio._backends._asyncio"


def attend(worker: Any, governing: Callable[[], Lockstep | None]) -> None:
    """From now on, a call that it gets from a run is in step with that run."""
    calls: queue.Queue[Any] = worker.queue
    if "put_nowait" in vars(calls):
        return
    put, task_done = calls.put_nowait, calls.task_done
    latest: list[_Call] = []

    def put_call(item: Any) -> None:
        if item is None or (lockstep := governing()) is None:
            put(item)
            return
        latest.append(call := _Call(lockstep, *item[:2]))
        with lockstep.aside():
            put((call, *item[1:]))
            lockstep.enlist(call.runner)

    def end_call() -> None:
        task_done()
        if latest:
            call = latest.pop(0)
            call.lockstep.end(call.runner)

    vars(calls).update(put_nowait=put_call, task_done=end_call)


def dismiss(worker: Any, loop: object) -> None:
    """One that belongs to a loop stops with its main task, which an abandoned run never ends."""
    if getattr(worker, "loop", None) is loop and not worker.stopping:
        worker.stop()


class _Call:
    """Takes the place of a call's context."""

    def __init__(self, lockstep: Lockstep, context: contextvars.Context, function: object) -> None:
        self.lockstep, self.runner = lockstep, lockstep.new_runner(function, is_call=True)
        self._context = context

    def run(self, function: Callable[..., object], *args: object) -> object:
        self.lockstep.begin(self.runner, at_once=not self.lockstep.governs_all)
        try:
            return self._context.run(function, *args)
        finally:
            self.lockstep.returned(self.runner)
