"""How tasks and threads behave while a schedule from before version 4 is replayed.

Such a schedule must meet the steps that it did. Then, sets of tasks had one order. A call on a
thread had a step for its body and one for each word to the loop, and its waits took real time.
"""

import asyncio
import functools
import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from typing import Any

from millstream.testing.loops.asyncio.lockstep import Lockstep
from millstream.testing.loops.asyncio.runners import Runner
from millstream.testing.loops.protocol import Delay, Director
from millstream.testing.places import package


class SerialFuture(asyncio.Future[Any]):
    def __init__(self, *, loop: Any) -> None:
        self._serial: int = loop.next_serial()
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._serial


class SerialTask(asyncio.Task[Any]):
    def __init__(self, coro: Coroutine[Any, Any, Any], *, loop: Any, **options: Any) -> None:
        self._serial: int = loop.next_serial()
        self._keeper = loop
        super().__init__(coro, loop=loop, **options)
        vars(loop).setdefault("kept_tasks", []).append(self)

    def __hash__(self) -> int:
        return self._serial

    def cancel(self, msg: object = None) -> bool:
        cancel = functools.partial(super().cancel, msg)
        caller = sys._getframe().f_back
        # Anyio comes to a task by way of sets of cancel scopes.
        if caller is not None and package(caller) == "anyio":
            return bool(self._keeper.cancel_in_order(self._serial, cancel))
        return cancel()


class OldLockstep(Lockstep):
    governs_all = False

    def __init__(self, director: Director, next_number: Callable[[], int]) -> None:
        super().__init__(director, next_number)
        self._outboxes = defaultdict[Runner, deque[Callable[[], object]]](deque)
        self._timed: set[Runner | None] = set()

    def wait(
        self, is_over: Callable[[], bool], timeout: float | None = None, what: str = ""
    ) -> bool | None:
        runner, limit = self.runner(), time.monotonic() + (math.inf if timeout is None else timeout)
        if timeout is not None:
            self._timed.add(runner)
        waited = super().wait(lambda: is_over() or time.monotonic() >= limit, None, "")
        self._timed.discard(runner)
        return waited and is_over()

    def give_way(self, what: str = "") -> None:
        pass

    def post(self, arrive: Callable[[], object]) -> None:
        runner = self.runner()
        if runner is None or runner.returned:
            super().post(arrive)
            return
        self._outboxes[runner].append(arrive)
        if len(self._outboxes[runner]) == 1:
            self.posts.append(functools.partial(self._offer, runner))

    def returned(self, runner: Runner) -> None:
        super().wait(lambda: not self._outboxes[runner], None, "")
        super().returned(runner)

    def _offer(self, runner: Runner) -> None:
        def arrive() -> None:
            outbox.popleft()()
            self._offer(runner)
            self.settle()

        if outbox := self._outboxes[runner]:
            what = "a thread's call to the loop"
            self.director.add_delay(Delay("thread", runner.number, arrive, what, runner.site))

    def is_at_work(self) -> bool:
        return bool(self._timed) or super().is_at_work()
