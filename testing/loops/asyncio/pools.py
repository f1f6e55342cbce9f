"""Calls on the executors of `concurrent.futures`, each of which is a runner of its own.

The executors are the real ones, so they close, break and set up their workers as they always do.
Which worker takes a call is no part of a schedule, since a pool may be older than the run.
"""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import attrs

from millstream.testing.loops.asyncio.lockstep import Lockstep
from millstream.testing.loops.asyncio.runners import Runner, Worker
from millstream.testing.loops.protocol import Abandoned


@attrs.define(eq=False)
class _Call:
    pool: Any  # None for the loop's own threads.
    runner: Runner
    future: Future[Any] = attrs.field(factory=Future)  # The one that the program has.


class _RemoteFuture(Future[Any]):
    def __init__(self, real: Future[Any]) -> None:
        super().__init__()
        self._real = real

    def cancel(self) -> bool:
        return self._real.cancel() and super().cancel()


class Pools:
    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep
        self._calls: dict[Executor, list[_Call]] = {}  # Those that are unfinished, oldest first.

    def start(self, function: Callable[[], object]) -> Future[Any]:
        """Run it on one of the loop's own threads, which like a real loop's serve call after call.

        None serves another run, since what a call leaves in a `threading.local` would show there.
        """
        lockstep = self._lockstep
        call = _Call(None, lockstep.new_runner(function, is_call=True))
        with lockstep.aside():
            worker = lockstep.idle.pop() if lockstep.idle else Worker()
        lockstep.enlist_stopped(call.runner, worker)
        worker.give(functools.partial(self._run, call, function))
        return call.future

    def submit(
        self, pool: Any, really: Callable[..., Future[Any]], function: functools.partial[Any]
    ) -> Future[Any]:
        lockstep, calls = self._lockstep, self._calls.setdefault(pool, [])
        call = _Call(pool, lockstep.new_runner(function, is_call=True))
        call.runner.queued = len(calls) >= pool._max_workers
        with lockstep.aside():
            if _is_remote(pool):
                real = really(pool, function.func, *function.args, **function.keywords)
                call.future = _RemoteFuture(real)
                calls.append(call)
                await_real = functools.partial(self._await_remote, real)
                Worker().give(functools.partial(self._run, call, await_real))
            else:
                # The pool's own count can be off by a race, and it would then start no worker.
                pool._idle_semaphore = threading.Semaphore(max(0, len(pool._threads) - len(calls)))
                real = really(pool, self._run, call, function)
                calls.append(call)
                real.add_done_callback(functools.partial(self._pass_on_refusal, call))
            lockstep.enlist(call.runner)
        return call.future

    def shutdown(self, pool: Any, really: Callable[..., None], wait: bool, cancel: bool) -> None:
        lockstep, calls = self._lockstep, self._calls.get(pool, [])
        if cancel and calls:
            lockstep.give_way()
            for call in calls.copy():
                call.future.cancel()
        with lockstep.aside():
            really(pool, wait and _is_remote(pool), cancel_futures=cancel)
        if wait:
            lockstep.wait(lambda: not calls)
            with lockstep.aside():
                really(pool)

    def _await_remote(self, real: Future[Any]) -> object:
        with self._lockstep.aside():
            return real.result()

    def _run(self, call: _Call, function: Callable[[], object]) -> bool:
        """Returns whether its thread is to wait for another call of the loop's."""
        lockstep, future, runner = self._lockstep, call.future, call.runner
        is_reusable = call.pool is None and lockstep.governs_all
        try:
            if call.pool is None:
                lockstep.go_on(runner)
            else:
                lockstep.begin(runner)
            if future.set_running_or_notify_cancel():
                try:
                    hand_over = functools.partial(future.set_result, function())
                except Abandoned:
                    raise
                except BaseException as error:
                    hand_over = functools.partial(future.set_exception, error)
                lockstep.returned(runner)
                hand_over()
        except Abandoned:
            pass
        finally:
            if is_reusable and not runner.free and isinstance(runner.thread, Worker):
                lockstep.idle.append(runner.thread)
            self._finish(call)
            call = future = hand_over = None  # type: ignore[assignment]  # An error holds this frame.
        return is_reusable and not runner.free  # Asked again, since the run may have just ended.

    def _pass_on_refusal(self, call: _Call, real: Future[Any]) -> None:
        """A pool that breaks, or is told to drop its calls, ends them without running them."""
        if call.runner.thread is not None:
            return
        if real.cancelled():
            call.future.cancel()
        elif call.future.set_running_or_notify_cancel():
            call.future.set_exception(real.exception())
        self._finish(call)

    def _finish(self, call: _Call) -> None:
        if call.pool is not None:
            calls = self._calls[call.pool]
            calls.remove(call)
            for each in calls[: call.pool._max_workers]:
                each.runner.queued = False
        self._lockstep.end(call.runner)


def _is_remote(pool: Executor) -> bool:
    """Whether its calls run in another process or interpreter."""
    of_interpreters = getattr(concurrent.futures, "InterpreterPoolExecutor", ())
    return isinstance(pool, of_interpreters) or not isinstance(pool, ThreadPoolExecutor)
