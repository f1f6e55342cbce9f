"""How a device ends."""

from collections.abc import Callable

from millstream.base.errors import UsageError
from millstream.scheduler.options import Options
from millstream.streams import ambient, threadsafe
from millstream.streams.bridge import uninterrupted
from millstream.streams.core import Core
from millstream.streams.waiting import until


class Lifetime:
    """Keeps a device among the open ones until it is closed.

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
        ambient.open_devices.append(device)

    @uninterrupted
    async def close(self, error: BaseException | None) -> None:
        """Close, after a block that raised `error` or else ended normally."""
        core = self._core
        if self._closing:
            if error is None:
                await self._closed.wait()
            return
        running = ambient.current().running
        if running is not None and running.lane.core is core and not running.done:
            raise UsageError("A task can't close its own device. Close it from outside.")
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

    async def close_with_loop(self) -> None:
        """Stand by until the loop cancels its remaining tasks, and close then."""
        try:
            await self._closed.wait()
        except BaseException as error:
            await self.close(error)
            raise

    async def _flush(self) -> None:
        """Let cancelled tasks pass through, so that nothing which waits for them is stranded."""
        core = self._core
        if any(node.state == "running" and not node.dropped for node in core.unfinished()):
            core.root.cancel()  # A second Ctrl-C has ended the wait for them.
            if any(node.cancel_requested and not node.dropped for node in core.unfinished()):
                return
        core.cut_loose()
        for lane in list(core.busy):
            if (last := lane.last()) is not None:
                await until(last, shield=True)

    def _shut_down(self) -> None:
        core = self._core
        drained = next(core.unfinished(), None) is None
        core.executor.close(wait=drained)
        threadsafe.break_promises(core)
        core.locals.close()
        ambient.open_devices.remove(self._device)
        if drained:
            self._release()
        self._closed.set()
