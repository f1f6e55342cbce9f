"""The bridge to trio."""

import contextlib
import contextvars
import weakref
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import trio

from millstream.base.log import log_error
from millstream.streams.loop import doorbell
from millstream.streams.loop.bridge import SLOW_TURN, Body, Bridge, Flag, OnExit, Tie, always
from millstream.streams.loop.interrupts import protect_with, uninterrupted
from millstream.tracing.record.records import PULSE

if TYPE_CHECKING:
    from millstream.tracing.record.watch import Watch

protect_with(trio.lowlevel.enable_ki_protection)

_MANY_TURNS = 4  # In half a pulse.
_PULSES_OF_REST = 10

_installed = trio.lowlevel.RunVar["TrioBridge | None"]("millstream bridge", default=None)
_doorbell = trio.lowlevel.RunVar[doorbell.Doorbell]("millstream doorbell")


def bridge() -> Bridge:
    """That of the current run."""
    found = _installed.get()
    if found is None:
        found = TrioBridge(with_doorbell=doorbell.AVAILABLE)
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


class _Flag:
    """A `trio.Event` at half the cost. Its waiter may listen for the loop's calls meanwhile."""

    def __init__(self, bridge: "TrioBridge") -> None:
        self.abandoned = False
        self._bridge = bridge
        self._is_set = False
        self._tasks: list[trio.lowlevel.Task] = []

    def is_set(self) -> bool:
        return self._is_set

    @uninterrupted
    def set(self) -> None:
        tasks, self._tasks, self._is_set = self._tasks, [], True
        for task in tasks:
            trio.lowlevel.reschedule(task)
        if self._bridge.asleep_on is self:  # On the doorbell, where no rescheduling would reach it.
            self._bridge.ring_doorbell()

    @uninterrupted
    async def wait(self) -> None:
        self.abandoned = False
        if self._is_set:
            await trio.lowlevel.checkpoint()
            return
        if self._bridge.can_listen:
            await self._bridge.listen(self)
        if not self._is_set:
            task = trio.lowlevel.current_task()
            self._tasks.append(task)
            await trio.lowlevel.wait_task_rescheduled(lambda _: self._abort(task))

    def _abort(self, task: trio.lowlevel.Task) -> trio.lowlevel.Abort:
        self._tasks.remove(task)
        self.abandoned = True
        return trio.lowlevel.Abort.SUCCEEDED


def _has_real_clock() -> bool:
    return type(trio.lowlevel.current_clock()).__name__ == "SystemClock"


class _Turns(trio.abc.Instrument):
    """Reports a run's turns. Unlike a timer alone, it lets the run fall idle, as tests may need.

    An instrument slows every turn, so while turns come quickly a timer takes its place.
    """

    def __init__(self, watch: "Watch") -> None:
        self._watch = watch
        self._turns, self._counted_from = 0, 0

    def before_io_wait(self, timeout: float) -> None:
        self._watch.turn(timeout > 0)
        if not self._watch.is_on:
            trio.lowlevel.remove_instrument(self)

    def after_io_wait(self, timeout: float) -> None:
        now = self._watch.turn()
        if now - self._counted_from > PULSE // 2:
            self._turns, self._counted_from = 0, now
        self._turns += 1
        # A test's clock may stand still, or jump to the timer.
        if self._turns == _MANY_TURNS and _has_real_clock():
            with contextlib.suppress(RuntimeError):  # The run has all but ended.
                trio.lowlevel.spawn_system_task(self._rest, name="millstream watch")

    def after_run(self) -> None:
        self._watch.turn(True)
        self._watch.stop()

    async def _rest(self) -> None:
        """Ends after a while, since the run may have nothing else to do, or if a turn is slow."""
        if not self._watch.is_on:
            return
        trio.lowlevel.remove_instrument(self)
        try:
            for _ in range(_PULSES_OF_REST):
                with trio.move_on_after(PULSE / 1e9) as timer:
                    await trio.lowlevel.wait_task_rescheduled(self._on_timer)
                if trio.current_time() - timer.deadline > SLOW_TURN or not self._watch.is_on:
                    return
        finally:
            trio.lowlevel.add_instrument(self)

    def _on_timer(self, _: object) -> trio.lowlevel.Abort:
        """trio calls this before any task of the turn, which the task itself could come after."""
        self._watch.turn()
        return trio.lowlevel.Abort.SUCCEEDED


class TrioBridge(Bridge):
    """With a doorbell, one waiter listens for posts itself, which saves it a turn of the loop."""

    def __init__(self, *, with_doorbell: bool) -> None:
        super().__init__()
        self.can_listen = with_doorbell  # Whether a waiter may begin to.
        self.asleep_on: Flag | None = None  # What the listener waits for, while it is suspended.
        self._token = trio.lowlevel.current_trio_token()
        self._doorbell: Callable[[], doorbell.Doorbell | None] = lambda: None
        # The listener sets this and then reads `woken`, and `post` does the reverse.
        self._is_listening = False
        if with_doorbell:
            _doorbell.set(bell := doorbell.Doorbell())
            self._doorbell = weakref.ref(bell)

    def install(self) -> None:
        """Make this the bridge of the current run."""
        _installed.set(self)

    @uninterrupted  # From Python 3.14, Ctrl-C could leave a lock of trio's taken.
    def wake_loop(self) -> None:
        if self._is_listening:
            self.ring_doorbell()
        else:
            self._token.run_sync_soon(self.answer)

    def ring_doorbell(self) -> None:
        if (bell := self._doorbell()) is not None:
            bell.ring()

    @uninterrupted
    async def listen(self, flag: Flag) -> None:
        """Make the posted calls until the flag is set, or until they come by the other route."""
        bell, self.can_listen, self._is_listening = _doorbell.get(), False, True
        try:
            while not (self.woken or flag.is_set()):
                self.asleep_on = flag
                await trio.lowlevel.wait_readable(bell.fd)
                self.asleep_on = None
                bell.answer()
                self.answer()
        finally:
            self.asleep_on, self.can_listen, self._is_listening = None, True, False
            if self.woken:
                self._token.run_sync_soon(self.answer)

    def flag_if_current(self) -> Flag | None:
        is_current = (
            trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token
        )
        return _Flag(self) if is_current else None

    def flag(self) -> Flag:
        return _Flag(self)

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

    def watch(self, descriptor: int, callback: Callable[[], object]) -> Callable[[], object]:
        is_watching = True

        async def read() -> None:
            while is_watching:  # A cancelled wait would still look at the descriptor first.
                await trio.lowlevel.wait_readable(descriptor)
                if is_watching:
                    self.answer_after(callback, self.answer)

        def stop() -> None:
            nonlocal is_watching
            is_watching = False
            cancel()

        def on_exit(result: object, error: BaseException | None, was_cancelled: bool) -> None:
            if error is not None:
                log_error("Internal error in %r", callback, error=error)

        cancel = self.spawn(read, contextvars.Context(), on_exit)
        return stop

    def report_turns(self, watch: "Watch") -> None:
        if self.flag_if_current() is None:
            self._token.run_sync_soon(trio.lowlevel.add_instrument, _Turns(watch))
        else:
            trio.lowlevel.add_instrument(_Turns(watch))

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
