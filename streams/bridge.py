"""The bridge to the event loop: the one module that knows trio from asyncio."""

import abc
import asyncio
import contextvars
import logging
import os
import signal
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeAlias

import trio

from millstream.base.errors import UsageError
from millstream.streams import doorbell

logger = logging.getLogger("millstream")

_NEVER = 1e9  # Seconds.

uninterrupted = trio.lowlevel.enable_ki_protection
"""Decorates a function whose bookkeeping Ctrl-C must not cut in two. It costs nothing per call."""

OnExit: TypeAlias = Callable[[object, BaseException | None, bool], None]
"""Takes an async function's result, its error, and whether it was cancelled."""


class Flag(Protocol):
    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


class Bridge(abc.ABC):
    """One event loop. Only `post` may be called from other threads."""

    def __init__(self) -> None:
        self.inbox: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._woken = False  # Whether a drain is on its way. Two at once would be harmless.

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Call `function` on the loop, in order, waking the loop once per batch."""
        self.inbox.append((function, args))
        if not self._woken:
            self._woken = True
            try:  # noqa: SIM105 - every await of a worker's task waits for this line.
                self._call_soon(self._awake)
            except (RuntimeError, ReferenceError):  # With the loop gone, nobody is left to tell.
                pass

    def _awake(self) -> None:
        self._woken = False
        self.drain()

    @uninterrupted
    def drain(self) -> None:
        """Make the calls posted so far. Those that they post wait, so the loop gets its turn."""
        inbox = self.inbox
        for _ in range(len(inbox)):
            function, args = inbox.popleft()
            try:
                function(*args)
            except Exception:  # One that escaped would end trio's whole run.
                logger.exception("Internal error in %r", function)

    @abc.abstractmethod
    def _call_soon(self, function: Callable[[], None]) -> None: ...

    @abc.abstractmethod
    def flag(self) -> Flag: ...

    def task_flag(self) -> Flag:
        """A flag for one waiter, which a posted call is likely to set soon."""
        return self.flag()

    @abc.abstractmethod
    def checkpoint(self) -> Awaitable[None]: ...

    @abc.abstractmethod
    def raise_if_cancelled(self) -> Awaitable[None] | None:
        """What to await for that, if anything: under asyncio a running task is never cancelled."""

    @abc.abstractmethod
    def sleep(self, seconds: float) -> Awaitable[None]: ...

    @abc.abstractmethod
    async def wait_shielded(self, flag: Flag) -> None:
        """Wait for the flag, however often the caller is cancelled, but for a second Ctrl-C."""

    @abc.abstractmethod
    def spawn(
        self,
        function: Callable[[], Awaitable[object]],
        context: contextvars.Context,
        on_exit: OnExit,
    ) -> Callable[[], object]:
        """Run an async function in a task that has no parent. Returns what cancels it."""

    def call_when_closed(self, function: Callable[[], object]) -> Callable[[], None]:
        """Call `function` if the loop is closed without being wound down. Returns what stops that.

        That can't happen to trio's.
        """
        return lambda: None

    def interruptions(self, error: BaseException) -> int:
        """How many presses of Ctrl-C have led to `error`."""
        presses = 0
        cause: BaseException | None = error
        while isinstance(cause, KeyboardInterrupt) and presses < 2:
            presses, cause = presses + 1, cause.__context__
        return presses

    @staticmethod
    def is_cancellation(error: BaseException) -> bool:
        return isinstance(error, trio.Cancelled | asyncio.CancelledError)


class TrioBridge(Bridge):
    def __init__(self) -> None:
        super().__init__()
        self._token = trio.lowlevel.current_trio_token()

    def install(self) -> None:
        """Make this the bridge of the current run."""
        _trio_bridge.set(self)

    def _call_soon(self, function: Callable[[], None]) -> None:
        self._token.run_sync_soon(function)

    def flag(self) -> Flag:
        return trio.Event()

    checkpoint = staticmethod(trio.lowlevel.checkpoint)

    raise_if_cancelled = staticmethod(trio.lowlevel.checkpoint_if_cancelled)

    def sleep(self, seconds: float) -> Awaitable[None]:
        return trio.sleep(seconds)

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

        try:
            trio.lowlevel.spawn_system_task(run, name="millstream task", context=context)
        except RuntimeError:  # The run has all but ended.
            on_exit(None, None, True)
        return scope.cancel


class _ListeningBridge(TrioBridge):
    """Lets one waiter listen for posts itself, which saves it a turn of trio's scheduler."""

    def __init__(self) -> None:
        super().__init__()
        self.doorbell = doorbell.Doorbell()
        # The listener sets this and then reads `_woken`, and `post` does the reverse.
        self.listener: Flag | None = None

    def _call_soon(self, function: Callable[[], None]) -> None:
        if self.listener is None:
            self._token.run_sync_soon(function)
        else:
            self.doorbell.ring()

    def task_flag(self) -> Flag:
        return self.flag() if self.listener is not None else _ListeningFlag(self)

    @uninterrupted
    async def listen(self, flag: "_ListeningFlag") -> bool:
        """Make the posted calls until the flag is set. False if the waiter must do without."""
        if self.listener is not None or flag.is_set():
            return False
        self.listener = flag
        try:
            # A drain that is already on its way by the other route would not ring.
            while not self._woken:
                flag.asleep = True
                await trio.lowlevel.wait_readable(self.doorbell.fd)
                flag.asleep = False
                self.doorbell.answer()
                self._awake()
                if flag.is_set():
                    return True
            return False
        finally:
            self.listener, flag.asleep = None, False
            if self._woken:
                self._token.run_sync_soon(self._awake)


class _ListeningFlag:
    def __init__(self, bridge: _ListeningBridge) -> None:
        self.asleep = False  # On the doorbell, where the event would not wake it.
        self._bridge = bridge
        self._event = trio.Event()

    def set(self) -> None:
        self._event.set()
        if self.asleep:
            self._bridge.doorbell.ring()

    def is_set(self) -> bool:
        return self._event.is_set()

    async def wait(self) -> None:
        if not await self._bridge.listen(self):
            await self._event.wait()


class _Token:
    """Something to hold a weak reference to."""


class _AsyncioBridge(Bridge):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = weakref.proxy(loop)  # The table of bridges must not keep its keys alive.
        self._tasks: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.
        self._runner: Callable[[], asyncio.Runner | None] = lambda: None
        self._doorbell = None
        if doorbell.AVAILABLE and isinstance(loop, asyncio.SelectorEventLoop):
            self._doorbell = doorbell.Doorbell()
            contextvars.Context().run(loop.add_reader, self._doorbell.fd, self._answer)

    def _call_soon(self, function: Callable[[], None]) -> None:
        if self._doorbell is None:
            self._loop.call_soon_threadsafe(function)
        else:
            self._doorbell.ring()

    def _answer(self) -> None:
        assert self._doorbell is not None
        self._doorbell.answer()
        self._awake()

    def flag(self) -> Flag:
        return asyncio.Event()

    def checkpoint(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def raise_if_cancelled(self) -> None:
        return None

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asyncio.sleep(seconds)

    async def wait_shielded(self, flag: Flag) -> None:
        while not flag.is_set():
            try:
                await flag.wait()
            except asyncio.CancelledError as error:
                if self.interruptions(error) > 1:
                    raise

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

        task: asyncio.Task[None] = self._loop.create_task(run(), context=context)
        self._tasks.add(task)
        task.add_done_callback(forget)
        return task.cancel


_trio_bridge = trio.lowlevel.RunVar[Bridge | None]("millstream bridge", default=None)
_asyncio_bridges = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Bridge]()

# A child that was forked in a trio task seems to be in it for good, even if it then runs asyncio.
_forked_in_trio = False


def _after_fork() -> None:
    global _forked_in_trio
    _forked_in_trio = trio.lowlevel.in_trio_task()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def current_bridge() -> Bridge:
    """The bridge to the loop that is running this code."""
    if trio.lowlevel.in_trio_task() and not (_forked_in_trio and asyncio._get_running_loop()):
        bridge = _trio_bridge.get()
        if bridge is None:
            _trio_bridge.set(bridge := _ListeningBridge() if doorbell.AVAILABLE else TrioBridge())
        return bridge
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise UsageError("millstream needs a running trio or asyncio event loop.") from None
    bridge = _asyncio_bridges.get(loop)
    if bridge is None:
        bridge = _asyncio_bridges[loop] = _AsyncioBridge(loop)
    return bridge
