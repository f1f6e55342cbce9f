"""How a device ends: closed by its owner, or outliving its loop, the interpreter or a fork."""

import atexit
import contextlib
import ctypes
import math
import os
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable

from millstream.base.errors import ClosedError, UsageError
from millstream.base.log import logger
from millstream.kernels.plans.context import KernelContext
from millstream.scheduler import overdue
from millstream.scheduler.backends import blas
from millstream.scheduler.backends.threads import Threads
from millstream.scheduler.options import Options
from millstream.streams import ambient
from millstream.streams import locals as worker_locals
from millstream.streams.checks import deadlock
from millstream.streams.engine.core import Node, running
from millstream.streams.engine.failure import Unwound
from millstream.streams.engine.work import SUSPENDED
from millstream.streams.loop.blocking import in_thread
from millstream.streams.loop.current import current_bridge
from millstream.streams.loop.interrupts import uninterrupted
from millstream.streams.observers import Tracer
from millstream.streams.scope import RootScope
from millstream.streams.wait import until

EXIT_PATIENCE = 2.0
"""The seconds that interpreter exit gives running functions to return, once they are told."""

_LOOP_ENDED = (
    "The device was closed when its event loop ended. Open one in the loop that is to use it."
)
_TIMED_OUT = "The device was closed without waiting for its tasks, at the timeout of aclose()."
_EXITING = "The device was closed because the interpreter is exiting."

_UNWINDING = 0.5  # The seconds that one which is then interrupted gets.

_open: dict["Lifetime", None] = {}
_left_behind = weakref.WeakSet[Node]()  # Tasks that were running when their device gave up on them.
_stopping = weakref.WeakSet[Threads]()  # Their processes may have yet to exit.


class Lifetime:
    """Keeps a device among the open ones until it ends."""

    def __init__(self, context: KernelContext, root: RootScope, options: Options) -> None:
        self.on_end: Callable[[], object] = bool
        self._context = context
        self._root = root
        self._engine = engine = context.engine
        self._tracer = Tracer(engine)
        self._why_closed: str | None = None  # If not by its owner.
        self._closing = False
        self._deadline = math.inf  # That of `aclose(timeout=...)`.
        self._closed = engine.bridge.flag()
        self._blas_limit = blas.Limit(options.blas_threads)
        self._standby = self._close_with_loop()
        _finish(anext(self._standby))
        self._stop_watching = engine.bridge.call_when_closed(lambda: self.abandon(_LOOP_ENDED))
        _open[self] = None
        ambient.open_devices.append(context)

    @uninterrupted
    async def close(self, error: BaseException | None, timeout: float | None = None) -> None:
        """Close, after a block that raised `error` or else ended normally."""
        engine = self._engine
        if error is None:
            self._check_may_close()
        elif self._closing:
            return
        if self._closing:
            if self not in _open:
                await current_bridge().checkpoint()
            else:
                if timeout is not None:
                    await self._limit(timeout)
                await self._closed.wait()
            return
        self._closing = True
        for flush in self._context.before_close.copy():
            flush()
        # Lest callers keep it open for ever, only what its tasks and callbacks submit is still
        # taken: from threads at once, and on the loop once the present tasks are over.
        self._context.entrance.restrict(_is_inside_task)
        self._root.on_second_round = lambda: engine.restrict(
            lambda: engine.bridge.draining or _is_inside_task()
        )
        if timeout is not None:
            await self._limit(timeout)
        try:
            with overdue.reminders(engine):
                await self._root.leave(error)
        except GeneratorExit as exit:
            error = exit
            raise
        finally:
            engine.close(self._why_closed)
            try:
                if not isinstance(error, GeneratorExit):
                    await self._flush()
                    await self._stop_workers()
            finally:
                self._shut_down()

    def abandon(self, reason: str) -> list[Node]:
        """End at once, without the loop's help. Returns the tasks that are still on a thread."""
        engine = self._engine
        if self not in _open:
            return []
        self._closing = True
        self._why_closed = reason
        engine.close(reason)
        tasks = [node for node in engine.unfinished() if not (node.is_marker or node.dropped)]
        for node in sorted(tasks, key=lambda node: -node.id):
            with contextlib.suppress(RuntimeError):  # An async function's, from the dead loop.
                engine.cancel(node, True)
        if tasks:
            logger.warning("%s Unfinished tasks, now cancelled: %d.", reason, len(tasks))
        engine.halt()
        engine.stop_waiting_for_others()
        _finish(self._root.leave(GeneratorExit()))  # Logs the failures that nobody retrieved.
        self._shut_down()
        return [node for node in tasks if node.on_thread]

    def disown(self) -> None:
        """In a forked child, which has the device's memory but none of its threads."""
        self._closing = True
        self._engine.close()
        self._engine.halt()
        self._forget()

    async def _limit(self, timeout: float) -> None:
        """Wait for the tasks. At the timeout, or if cancelled, close without them and raise."""
        self._deadline = min(self._deadline, time.monotonic() + timeout)
        if not self._engine.is_open:  # Another call is waiting for the workers.
            self._hurry_processes()
        try:
            with overdue.reminders(self._engine):
                problem = await overdue.cancel_after(timeout, self._root, self._engine)
        except BaseException:
            for node in self.abandon(_TIMED_OUT):
                logger.warning("Closed without waiting for %s", deadlock.name(node))
            self._engine.abandon_waiters(_TIMED_OUT)
            raise
        if problem is not None:
            self.abandon(_TIMED_OUT)
            self._engine.abandon_waiters(_TIMED_OUT)
            await self._stop_workers()
            raise TimeoutError(problem)

    async def _stop_workers(self) -> None:
        """If that may take long, as exit handlers can make it, then not on the loop."""
        engine, executor = self._engine, self._engine.executor
        if isinstance(executor, Threads) and executor.is_slow_to_stop():
            self._hurry_processes()
            stop = executor.join_processes if engine.busy_lanes() else executor.stop
            await in_thread(engine.bridge, stop, shield=True)

    def _hurry_processes(self) -> None:
        if isinstance(executor := self._engine.executor, Threads):
            left = max(self._deadline - time.monotonic(), _UNWINDING)
            executor.dismiss_processes(left)

    def _check_may_close(self) -> None:
        engine = self._engine
        engine.check_thread()
        if self not in _open:
            return
        if current_bridge() is not engine.bridge:
            raise UsageError("A device can be closed only in the event loop that opened it.")
        task = running.get()
        if task is not None and task.engine is engine and not task.done:
            raise UsageError("A task can't close its own device. Close it from outside.")

    async def _close_with_loop(self) -> AsyncGenerator[None]:
        """Both loops close their async generators last of all. Unlike a task, one is unseen."""
        try:
            yield
        finally:
            if not self._closing:
                self._why_closed = _LOOP_ENDED
                await self.close(ClosedError(_LOOP_ENDED))

    async def _flush(self) -> None:
        """Let cancelled tasks pass through, so that nothing which waits for them is stranded."""
        engine = self._engine
        if any(node.on_thread or node.state is SUSPENDED for node in engine.unfinished()):
            self._root.cancel()  # A second Ctrl-C has ended the wait for them.
            if any(node.cancel_requested and not node.dropped for node in engine.unfinished()):
                engine.halt()
                return
        engine.stop_waiting_for_others()
        for head in engine.heads():
            if (last := head.lane.last() if head.lane.serial else head) is not None:
                await until(last, shield=True)
        engine.bridge.drain()

    def _shut_down(self) -> None:
        if self not in _open:
            return
        engine = self._engine
        self._forget()
        drained = not engine.busy_lanes()
        _left_behind.update(node for node in engine.heads() if node.on_thread)
        if isinstance(engine.executor, Threads):
            _stopping.add(engine.executor)
        try:
            engine.executor.close(drained)
        finally:
            self._context.entrance.close(self._why_closed)
            self._blas_limit.lift()
            with contextlib.suppress(RuntimeError):  # Its waiters may have lost their loop.
                self._closed.set()
        worker_locals.tear_down(engine)
        if self._root.hook is not None:
            self._root.hook.close()
        if drained:  # Otherwise a task may still be using these.
            self._context.release_caches()
            self._context.pool.trim()

    def _forget(self) -> None:
        del _open[self]
        self.on_end()
        ambient.open_devices.remove(self._context)
        self._tracer.close()
        self._stop_watching()
        with contextlib.suppress(RuntimeError):  # It is the one that is closing the device.
            _finish(self._standby.aclose())
        del self._standby  # Even once it has finished, it refers to its whole loop.


def _finish(awaitable: Awaitable[object]) -> None:
    """Run what is async in form, but never waits."""
    for _ in awaitable.__await__():
        raise AssertionError(f"{awaitable!r} waited.")


def _is_inside_task() -> bool:
    task = running.get()
    return task is not None and not task.done


def _at_exit() -> None:
    """Workers are daemons, which the interpreter would stop in the middle of whatever they do."""
    for node in _still_running(
        [node for lifetime in list(_open) for node in lifetime.abandon(_EXITING)], EXIT_PATIENCE
    ):
        logger.warning("Exiting without waiting for %s", deadlock.name(node))
    # Before 3.14, a thread that wants the GIL during the exit has its stack unwound. If it is
    # inside a C++ library, such as PyTorch, that aborts the process. So get it out of there first.
    stuck = [node for node in list(_left_behind) if node.runner]
    for node in stuck:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(node.runner), ctypes.py_object(Unwound)
        )
    _still_running(stuck, _UNWINDING)
    for executor in list(_stopping):
        executor.join_processes()


def _still_running(nodes: list[Node], seconds: float) -> list[Node]:
    deadline = time.monotonic() + seconds
    while (nodes := [node for node in nodes if node.on_thread]) and time.monotonic() < deadline:
        time.sleep(0.005)
    return nodes


def _after_fork() -> None:
    _left_behind.clear()
    _stopping.clear()
    for lifetime in list(_open):
        lifetime.disown()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
