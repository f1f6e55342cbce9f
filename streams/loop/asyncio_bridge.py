"""The bridge to asyncio, on any of its loops."""

import asyncio
import contextlib
import contextvars
import functools
import math
import signal
import sys
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from millstream.streams.loop import doorbell
from millstream.streams.loop.asyncio_ties import AsyncioBody
from millstream.streams.loop.bridge import SLOW_TURN, Body, Bridge, Flag, OnExit
from millstream.streams.loop.inbox import AsyncioFlag
from millstream.tracing.record.records import PULSE

if TYPE_CHECKING:
    from millstream.tracing.record.watch import Watch

_NEVER = 1e9  # Seconds.
_running_loop = asyncio._get_running_loop

_bridges = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, "AsyncioBridge"]()


def bridge(loop: asyncio.AbstractEventLoop) -> Bridge:
    found = _bridges.get(loop)
    if found is None:
        found = AsyncioBridge(loop)
        found.install()
    return found


def _anyio_shield() -> contextlib.AbstractContextManager[object]:
    """A cancelled scope of anyio's cancels its tasks at every turn of the loop, unless shielded."""
    if "anyio._backends._asyncio" not in sys.modules:
        return contextlib.nullcontext()
    shield: contextlib.AbstractContextManager[object] = sys.modules["anyio"].CancelScope(
        shield=True
    )
    return shield


def _cancel_again(task: asyncio.Task[object], requests: int, message: object) -> None:
    """Unless whoever asked has withdrawn the request, as a timeout does when its block is left."""
    if task.cancelling() >= requests and not task.done():
        task.uncancel()
        task.cancel(message)


class _Token:
    """Something to hold a weak reference to."""


class AsyncioBridge(Bridge):
    def __init__(self, loop: asyncio.AbstractEventLoop, *, with_doorbell: bool = True) -> None:
        super().__init__()
        self._loop = weakref.proxy(loop)  # The table of bridges must not keep its keys alive.
        self._loop_ref = weakref.ref(loop)
        self._tasks: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.
        self._runner: Callable[[], asyncio.Runner | None] = lambda: None
        self._doorbell: Callable[[], doorbell.Doorbell | None] = lambda: None
        if isinstance(loop, asyncio.BaseEventLoop):  # Unlike uvloop, it needs `prompt` in time.
            self.patience = PULSE * 13 // 10
        if with_doorbell and doorbell.AVAILABLE and isinstance(loop, asyncio.SelectorEventLoop):
            self._doorbell = weakref.ref(bell := doorbell.Doorbell())
            contextvars.Context().run(loop.add_reader, bell.fd, self._on_ring, bell)

    def install(self) -> None:
        """Make this the bridge of its loop."""
        if (loop := self._loop_ref()) is not None:
            _bridges[loop] = self

    def wake_loop(self) -> None:
        if (bell := self._doorbell()) is None:
            self._loop.call_soon_threadsafe(self.answer_and_resume)
        else:
            bell.ring()

    def _on_ring(self, bell: doorbell.Doorbell) -> None:
        try:
            bell.answer()
            self.answer_and_resume()
        except BaseException:  # Ctrl-C, after which the loop may be run again.
            bell.ring()
            raise

    def flag_if_current(self) -> Flag | None:
        loop = _running_loop()
        return AsyncioFlag(self, loop) if loop is not None and loop is self._loop_ref() else None

    def flag(self) -> Flag:
        return AsyncioFlag(self, self._loop_ref())

    def checkpoint(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asyncio.sleep(seconds)

    async def wait_at_most(self, flag: Flag, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await flag.wait()

    async def wait_shielded(self, flag: Flag) -> None:
        task, put_off = asyncio.current_task(), None
        on_its_way_out = self.is_cancellation(sys.exception())
        with _anyio_shield():
            while not flag.is_set():
                try:
                    await flag.wait()
                except asyncio.CancelledError as error:
                    if self.interruptions(error) > 1:
                        raise
                    if task is not None and task.cancelling() and not on_its_way_out:
                        put_off = task, task.cancelling(), error.args[0] if error.args else None
        if put_off is not None:
            self._loop.call_soon(_cancel_again, *put_off)

    def body(self) -> Body:
        return AsyncioBody()

    def watch(self, descriptor: int, callback: Callable[[], object]) -> Callable[[], object]:
        reader = functools.partial(self.answer_after, callback, self.answer_and_resume)
        contextvars.Context().run(self._loop.add_reader, descriptor, reader)
        return lambda: self._loop.remove_reader(descriptor)

    def watch_for_stalls(self, thread: int) -> None:
        """Not on a test's virtual clock, which would jump from each beat to the next."""
        loop = self._loop_ref()
        if not isinstance(loop, asyncio.BaseEventLoop) or (
            getattr(loop.time, "__func__", None) is asyncio.BaseEventLoop.time
        ):
            super().watch_for_stalls(thread)

    def report_turns(self, watch: "Watch") -> None:
        """asyncio tells nobody of its turns, so a timer has to come round."""
        self._loop.call_soon_threadsafe(self._beat, watch, math.inf, context=contextvars.Context())

    def _beat(self, watch: "Watch", due: float) -> None:
        """While the loop's turns are slow, each is reported, or two could pass for one stall."""
        if watch.is_on:
            watch.turn()
            now = time.perf_counter()
            if now - due > SLOW_TURN:
                self._loop.call_soon(self._beat, watch, now)
            else:
                self._loop.call_later(PULSE / 1e9, self._beat, watch, now + PULSE / 1e9)

    def prompt(self, watch: "Watch") -> None:
        """A timer runs last in its turn, which would make two slow turns look like one stall."""
        loop = self._loop_ref()
        if loop is None or loop.is_closed():
            watch.stop()
        elif not loop.is_running():
            watch.excuse()
        else:
            with contextlib.suppress(RuntimeError):  # It has closed since.
                loop.call_soon_threadsafe(watch.turn)

    def call_when_closed(self, function: Callable[[], object]) -> Callable[[], None]:
        # A loop tells nobody that it has closed, but it lets go of its timers' arguments.
        token = _Token()
        finalizer = weakref.finalize(token, function)
        finalizer.atexit = False
        timer = self._loop.call_later(
            _NEVER, lambda _: finalizer.detach(), token, context=contextvars.Context()
        )
        held = weakref.ref(timer)

        def stop() -> None:
            if finalizer.detach() and (timer := held()) is not None:
                timer.cancel()

        return stop

    def interruptions(self, error: BaseException) -> int:
        # `asyncio.run` makes a plain cancellation of Ctrl-C, and only its handler keeps count.
        handler = getattr(signal.getsignal(signal.SIGINT), "func", None)
        runner = getattr(handler, "__self__", None)
        if isinstance(runner, asyncio.Runner) and getattr(runner, "_loop", None) == self._loop:
            self._runner = weakref.ref(runner)
        presses = getattr(self._runner(), "_interrupt_count", 0)
        if presses and (self.is_cancellation(error) or isinstance(error, KeyboardInterrupt)):
            return int(presses)
        return super().interruptions(error)

    def spawn(
        self,
        function: Callable[[], Awaitable[object]],
        context: contextvars.Context,
        on_exit: OnExit,
    ) -> Callable[[], object]:
        async def run() -> None:
            try:
                result = await function()
            except (asyncio.CancelledError, GeneratorExit):
                raise
            except BaseException as error:  # SystemExit, say, would stop the loop.
                on_exit(None, error, False)
            else:
                on_exit(result, None, False)

        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if task.cancelled():  # Perhaps before `run` took its first step.
                on_exit(None, None, True)
            elif (error := task.exception()) is not None:  # Ctrl-C came in `run` itself.
                on_exit(None, error, False)

        task: asyncio.Task[None] = self._loop.create_task(run(), context=context)
        self._tasks.add(task)
        task.add_done_callback(forget)
        return task.cancel
