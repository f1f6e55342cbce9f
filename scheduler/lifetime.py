"""How a device ends: closed by its owner, or outliving its loop, the interpreter or a fork."""

import atexit
import contextlib
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from millstream.base.errors import ClosedError, UsageError
from millstream.scheduler import blas
from millstream.scheduler.options import Options
from millstream.streams import ambient, deadlock, threadsafe
from millstream.streams.bridge import current_bridge, logger, uninterrupted
from millstream.streams.core import Core
from millstream.streams.node import Node
from millstream.streams.waiting import until

EXIT_PATIENCE = 2.0
"""The seconds that interpreter exit gives running functions to return, once they are told."""

_LOOP_ENDED = (
    "The device was closed when its event loop ended. Open one in the loop that is to use it."
)
_EXITING = "The device was closed because the interpreter is exiting."

_open: dict["Lifetime", None] = {}


class Lifetime:
    """Keeps a device among the open ones until it ends.

    `release` gives back what tasks use, and is called only if none of them is left running.
    """

    def __init__(
        self, device: object, core: Core, options: Options, release: Callable[[], None]
    ) -> None:
        self._device = device
        self._core = core
        self._release = release
        self._closing = False
        self._closed = core.bridge.flag()
        self._blas_limit = blas.Limit(options.blas_threads)
        self._standby = self._close_with_loop()
        _finish(anext(self._standby))
        self._stop_watching = core.bridge.call_when_closed(lambda: self.abandon(_LOOP_ENDED))
        _open[self] = None
        ambient.open_devices.append(device)

    @uninterrupted
    async def close(self, error: BaseException | None) -> None:
        """Close, after a block that raised `error` or else ended normally."""
        core = self._core
        if error is None:
            self._check_may_close()
        elif self._closing:
            return
        if self._closing:
            await (current_bridge().checkpoint() if self not in _open else self._closed.wait())
            return
        self._closing = True
        try:
            await core.root.leave(error)
        except GeneratorExit as exit:
            error = exit
            raise
        finally:
            core.thread = None
            try:
                if not isinstance(error, GeneratorExit):
                    await self._flush()
            finally:
                self._shut_down()

    def abandon(self, reason: str) -> list[Node]:
        """End without the loop, which will never run again. Returns the tasks still on a thread."""
        core = self._core
        if self not in _open:
            return []
        self._closing = True
        core.thread, core.why_closed = None, reason
        tasks = [node for node in core.unfinished() if not (node.is_marker or node.dropped)]
        for node in sorted(tasks, key=lambda node: -node.id):
            with contextlib.suppress(RuntimeError):  # An async function's, from the dead loop.
                core.cancel(node, abandon=True)
        if tasks:
            logger.warning("%s Unfinished tasks, now cancelled: %d.", reason, len(tasks))
        core.stranded = True
        core.cut_loose()
        _finish(core.root.leave(GeneratorExit()))  # Logs the failures that nobody retrieved.
        self._shut_down()
        return [node for node in tasks if _is_on_thread(node)]

    def disown(self) -> None:
        """In a forked child, which has the device's memory but none of its threads."""
        self._closing = self._core.stranded = True
        self._core.thread = None
        self._forget()

    def _check_may_close(self) -> None:
        core = self._core
        core.check_thread()
        if self not in _open:
            return
        if current_bridge() is not core.bridge:
            raise UsageError("A device can be closed only in the event loop that opened it.")
        running = ambient.current().running
        if running is not None and running.lane.core is core and not running.done:
            raise UsageError("A task can't close its own device. Close it from outside.")

    async def _close_with_loop(self) -> AsyncGenerator[None]:
        """Both loops close their async generators last of all. Unlike a task, one is unseen."""
        try:
            yield
        finally:
            if not self._closing:
                self._core.why_closed = _LOOP_ENDED
                await self.close(ClosedError(_LOOP_ENDED))

    async def _flush(self) -> None:
        """Let cancelled tasks pass through, so that nothing which waits for them is stranded."""
        core = self._core
        if any(node.state == "running" and not node.dropped for node in core.unfinished()):
            core.root.cancel()  # A second Ctrl-C has ended the wait for them.
            if any(node.cancel_requested and not node.dropped for node in core.unfinished()):
                core.stranded = True
                return
        core.cut_loose()
        for lane in list(core.busy):
            if (last := lane.last()) is not None:
                await until(last, shield=True)
        core.bridge.drain()

    def _shut_down(self) -> None:
        if self not in _open:
            return
        core = self._core
        self._forget()
        drained = next(core.unfinished(), None) is None
        try:
            core.executor.close(wait=drained)
        finally:
            threadsafe.break_promises(core)
            self._blas_limit.lift()
            with contextlib.suppress(RuntimeError):  # Its waiters may have lost their loop.
                self._closed.set()
        core.locals.close()
        if core.error_hook is not None:
            core.error_hook.close()
        if drained:
            self._release()

    def _forget(self) -> None:
        del _open[self]
        ambient.open_devices.remove(self._device)
        self._stop_watching()
        with contextlib.suppress(RuntimeError):  # It is the one that is closing the device.
            _finish(self._standby.aclose())


def _finish(awaitable: Awaitable[object]) -> None:
    """Run what is async in form, but never waits."""
    for _ in awaitable.__await__():
        raise AssertionError(f"{awaitable!r} waited.")


def _is_on_thread(node: Node) -> bool:
    work = node.work
    return work is not None and node.state == "running" and not (work.suspended or node.dropped)


def _at_exit() -> None:
    # Workers are daemons, which the interpreter would stop in the middle of whatever they do.
    running = [node for lifetime in list(_open) for node in lifetime.abandon(_EXITING)]
    deadline = time.monotonic() + EXIT_PATIENCE
    while (running := list(filter(_is_on_thread, running))) and time.monotonic() < deadline:
        time.sleep(0.005)
    for node in running:
        logger.warning("Exiting without waiting for %s", deadlock.name(node))


def _after_fork() -> None:
    for lifetime in list(_open):
        lifetime.disown()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
