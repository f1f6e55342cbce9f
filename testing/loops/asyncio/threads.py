"""What an explored asyncio loop has to do with other threads."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVarTuple

from millstream.base.sites import Site
from millstream.testing.loops.asyncio.interception import intercepting, let_it_begin
from millstream.testing.loops.asyncio.lockstep import Lockstep
from millstream.testing.loops.asyncio.pools import Pools
from millstream.testing.loops.asyncio.version3 import OldLockstep
from millstream.testing.loops.protocol import Director
from millstream.testing.places import calling_line, cite

Ts = TypeVarTuple("Ts")


class Threads(asyncio.AbstractEventLoop):
    times_waits = True
    _home: int

    def __init__(self, director: Director, next_number: Callable[[], int]) -> None:
        self.lockstep = (Lockstep if director.version >= 4 else OldLockstep)(director, next_number)
        self._director = director
        self._pools = Pools(self.lockstep)
        self._executor: concurrent.futures.Executor | None = None
        self._is_shut_down = False
        self._calls: dict[concurrent.futures.Future[Any], None] = {}  # Of the default executor.

    def keeping_threads_in_step(self) -> contextlib.AbstractContextManager[None]:
        self._home = threading.get_ident()
        return intercepting(self, self.lockstep, self._pools)

    def awaits_threads(self) -> bool:
        """As with `asyncio.run`, only calls on the default executor hold up the end for long."""
        return bool(self._calls or (self.lockstep.governs_all and self.lockstep.count_ready()))

    def has_this_thread(self) -> bool:
        return self.lockstep.has_this_thread()

    def sleep(self, seconds: float) -> bool:
        # A stream's function only runs on the loop's thread for want of a worker.
        is_streams = threading.get_ident() == self._home and asyncio._get_running_loop() is None
        return not is_streams and self.lockstep.sleep(seconds)

    def blocked_threads(self) -> list[Site]:
        return [wait.site for wait in self.lockstep.waits() if wait.site]

    def check_thread(self) -> None:
        """Fail the run if this is another thread, whose call would not wake a real loop."""
        if threading.get_ident() == self._home or self.is_closed():
            return
        error = RuntimeError(
            f"Thread {threading.current_thread().name!r} uses an asyncio object that is not "
            f"thread-safe, so the loop may not notice.\n  {cite(calling_line())}\n"
            "Go through loop.call_soon_threadsafe() or asyncio.run_coroutine_threadsafe()."
        )
        self.lockstep.posts.append(functools.partial(self._director.stop, error))

    # Asyncio's interface.

    def run_in_executor(
        self, executor: Any, func: Callable[[*Ts], Any], *args: *Ts
    ) -> asyncio.Future[Any]:
        if self.is_closed():
            raise RuntimeError("Event loop is closed")
        call = self._submit_by_default(func, args) if executor is None else None
        future = asyncio.wrap_future(call or executor.submit(func, *args), loop=self)
        if self._director.version < 4:  # A cancellation took no turn of the loop to pass on.
            future.remove_done_callback(future._callbacks[0][0])
        return future

    def _submit_by_default(self, func: Any, args: Any) -> concurrent.futures.Future[Any]:
        if self._is_shut_down:
            raise RuntimeError("Executor shutdown has been called")
        if self._executor is None:
            call = self._pools.start(functools.partial(func, *args))
            let_it_begin(self.lockstep)
        else:
            call = self._executor.submit(func, *args)
        self._calls[call] = None
        call.add_done_callback(self._calls.pop)
        return call

    def set_default_executor(self, executor: concurrent.futures.Executor) -> None:
        if not isinstance(executor, concurrent.futures.ThreadPoolExecutor):
            raise TypeError("executor must be ThreadPoolExecutor instance")
        self._executor = executor

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        self._is_shut_down = True
        if self._executor is not None:
            self._executor.shutdown(wait=False)
        if self._calls:
            wait = functools.partial(concurrent.futures.wait, list(self._calls), timeout)
            await asyncio.wrap_future(self._pools.start(wait), loop=self)
        self.lockstep.retire_idle()
