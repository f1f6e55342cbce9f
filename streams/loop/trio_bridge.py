"""The bridge to trio."""

import contextvars
import weakref
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import trio

from millstream.streams.loop import doorbell
from millstream.streams.loop.bridge import (
    Body,
    Bridge,
    Flag,
    OneShot,
    OnExit,
    Tie,
    always,
    uninterrupted,
)

_installed = trio.lowlevel.RunVar["TrioBridge | None"]("millstream bridge", default=None)
_doorbell = trio.lowlevel.RunVar[doorbell.Doorbell]("millstream doorbell")


def bridge() -> Bridge:
    """That of the current run."""
    found = _installed.get()
    if found is None:
        found = _ListeningBridge() if doorbell.AVAILABLE else TrioBridge()
        found.install()
    return found


class _Body:
    """A task waits for all that runs in the nurseries that it opens, and for nothing else."""

    def __init__(self) -> None:
        self._task = trio.lowlevel.current_task()
        self._earlier = self._task.child_nurseries

    def tie(self) -> Tie | None:
        task, nursery = trio.lowlevel.current_task(), None
        while task is not self._task:
            if (nursery := task.parent_nursery) is None:
                return None
            task = nursery.parent_task
        return None if nursery in self._earlier else always


class _Shot:
    """A `trio.Event` for one waiter, at half the cost."""

    def __init__(self) -> None:
        self._done = False
        self._task: trio.lowlevel.Task | None = None

    def done(self) -> bool:
        return self._done

    @uninterrupted
    def set_result(self, result: None, /) -> None:
        task, self._task, self._done = self._task, None, True
        if task is not None:
            trio.lowlevel.reschedule(task)

    def __await__(self) -> Generator[Any, None, object]:
        return self._wait().__await__()

    @uninterrupted
    async def _wait(self) -> None:
        if self._done:
            await trio.lowlevel.checkpoint()
        else:
            self._task = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)

    def _abort(self, raise_cancel: object) -> trio.lowlevel.Abort:
        self._task = None
        return trio.lowlevel.Abort.SUCCEEDED


class TrioBridge(Bridge):
    def __init__(self) -> None:
        super().__init__()
        self._token = trio.lowlevel.current_trio_token()

    def install(self) -> None:
        """Make this the bridge of the current run."""
        _installed.set(self)

    def _call_soon(self, function: Callable[[], None]) -> None:
        self._token.run_sync_soon(function)

    def is_current(self) -> bool:
        return trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token

    def flag(self) -> Flag:
        return trio.Event()

    def one_shot(self) -> OneShot | None:
        return _Shot() if self.is_current() else None

    checkpoint = staticmethod(trio.lowlevel.checkpoint)

    check_cancelled = staticmethod(trio.lowlevel.checkpoint_if_cancelled)

    def sleep(self, seconds: float) -> Awaitable[None]:
        return trio.sleep(seconds)

    async def wait_at_most(self, flag: Flag, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await flag.wait()

    def body(self) -> Body:
        return _Body()

    async def wait_shielded(self, flag: Flag) -> None:
        with trio.CancelScope(shield=True):
            await flag.wait()

    def spawn(
        self,
        function: Callable[[], Awaitable[object]],
        context: contextvars.Context,
        on_exit: OnExit,
    ) -> Callable[[], object]:
        scope = trio.CancelScope()

        async def run() -> None:
            result, error, cancelled = None, None, True
            try:
                with scope:
                    result = await function()
                    cancelled = False
            except trio.Cancelled:  # The whole run is ending.
                raise
            except BaseException as caught:  # A system task must not raise.
                error, cancelled = caught, False
            finally:
                on_exit(result, error, cancelled)
                del error  # Its traceback holds this frame.

        try:
            trio.lowlevel.spawn_system_task(run, name="millstream task", context=context)
        except RuntimeError:  # The run has all but ended.
            on_exit(None, None, True)
        return scope.cancel


class _ListeningBridge(TrioBridge):
    """Lets one waiter listen for posts itself, which saves it a turn of trio's scheduler."""

    def __init__(self) -> None:
        super().__init__()
        _doorbell.set(bell := doorbell.Doorbell())
        self._doorbell = weakref.ref(bell)
        # The listener sets this and then reads `_woken`, and `post` does the reverse.
        self.listener: OneShot | None = None

    def _call_soon(self, function: Callable[[], None]) -> None:
        if self.listener is None:
            self._token.run_sync_soon(function)
        else:
            self.wake_listener()

    def wake_listener(self) -> None:
        if (bell := self._doorbell()) is not None:
            bell.ring()

    def one_shot(self) -> OneShot | None:
        if not self.is_current():
            return None
        return _Shot() if self.listener is not None else _ListeningShot(self)

    @uninterrupted
    async def listen(self, flag: "_ListeningShot") -> bool:
        """Make the posted calls until the wait is over. False if the waiter must do without."""
        if self.listener is not None or flag.done():
            return False
        bell, self.listener = _doorbell.get(), flag
        try:
            # A drain that is already on its way by the other route would not ring.
            while not self._woken:
                flag.asleep = True
                await trio.lowlevel.wait_readable(bell.fd)
                flag.asleep = False
                bell.answer()
                self._awake()
                if flag.done():
                    return True
            return False
        finally:
            self.listener, flag.asleep = None, False
            if self._woken:
                self._token.run_sync_soon(self._awake)


class _ListeningShot(_Shot):
    def __init__(self, bridge: _ListeningBridge) -> None:
        super().__init__()
        self.asleep = False  # On the doorbell, where being rescheduled would not wake it.
        self._bridge = bridge

    def set_result(self, result: None, /) -> None:
        super().set_result(result)
        if self.asleep:
            self._bridge.wake_listener()

    def __await__(self) -> Generator[Any, None, object]:
        if not (yield from self._bridge.listen(self).__await__()):
            yield from super().__await__()
        return None
