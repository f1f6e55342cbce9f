"""One run of a program, on a loop with a virtual clock and with every device simulated."""

import abc
import asyncio
import contextlib
import contextvars
import functools
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeAlias, TypeVar

import attrs
import trio

from millstream.base.errors import DeadlockError, DTypeError, UsageError
from millstream.scheduler.backends import kinds
from millstream.scheduler.backends.simulator import simulated
from millstream.scheduler.backends.simulator.world import World
from millstream.scheduler.options import Options
from millstream.streams import ambient
from millstream.streams.engine.engine import Engine
from millstream.streams.loop.bridge import Bridge
from millstream.testing.interrupts import deferring_interrupts
from millstream.testing.loops.asyncio.loop import AsyncioLoop
from millstream.testing.loops.protocol import PATIENCE, VERSION, Chance, Delay, Loop, LoopName, Turn
from millstream.testing.loops.trio_loop import TrioLoop
from millstream.testing.report.tasks import standstill
from millstream.testing.run.clocks import virtual_time

T = TypeVar("T")
Program: TypeAlias = Callable[[], Awaitable[Any]]
Ordering: TypeAlias = Literal["auto", "explicit"]

_LOOPS: dict[LoopName, type[TrioLoop | AsyncioLoop]] = {"trio": TrioLoop, "asyncio": AsyncioLoop}
_GLANCE = 0.01

stages: dict[Bridge, "Stage"] = {}
"""Those whose programs are running, by their loops."""


class Surrounded(abc.ABC):
    """A program with things to do before and after each of its runs, outside the loop."""

    @abc.abstractmethod
    def set_up(self) -> None: ...

    @abc.abstractmethod
    def tear_down(self) -> None:
        """What this raises is a failure of the run."""

    def functions(self) -> list[Callable[..., object]]:
        """Those of the user's that it runs. A change to any of them may have mended it."""
        return []


def check_program(program: object) -> None:
    if inspect.iscoroutine(program):
        program.close()
        raise DTypeError("Pass the async function itself, as in explore(main), and don't call it.")
    try:
        with contextlib.suppress(ValueError):  # It has no signature to check.
            inspect.signature(program).bind()  # type: ignore[arg-type]
    except TypeError:
        raise _not_a_program(program) from None


def check_loop(loop: LoopName) -> LoopName:
    if loop not in tuple(_LOOPS):
        raise UsageError(f"loop must be 'trio' or 'asyncio', not {loop!r}.")
    return loop


def _not_a_program(program: object) -> DTypeError:
    return DTypeError(
        f"A program is an async function of no arguments, unlike {program!r}. "
        "Give it its arguments with functools.partial."
    )


@deferring_interrupts()
def off_loop(function: Callable[[], T]) -> T:
    """Call a function that runs a loop: on another thread, if this one is running one already."""
    if not trio.lowlevel.in_trio_run() and asyncio._get_running_loop() is None:
        return function()
    with ThreadPoolExecutor(1, "simulation") as thread:
        return thread.submit(contextvars.copy_context().run, function).result()


class Stage(World):
    """Sees the program to its end, or to where it is stuck. A subclass decides the order."""

    jitter = False
    version = VERSION

    def __init__(self, loop: LoopName, ordering: Ordering | None = None) -> None:
        super().__init__()
        self.loop: Loop = _LOOPS[loop](self)
        self.seconds = 0.0
        self.result: Any = None
        self.error: BaseException | None = None
        self.stopping = False  # The outcome is settled, and what is left is cleaning up.
        self.waited_outside = False
        self._ordering = ordering
        self._loop_name = loop
        self._engines: list[Engine] = []
        self._misuse: BaseException | None = None
        self._stuck = False
        self._idle_since: float | None = None
        self._out_of_patience = False

    @abc.abstractmethod
    def add_task(self, turn: Turn) -> None: ...

    @abc.abstractmethod
    def add_delay(self, delay: Delay) -> None: ...

    def add_short_timeout(self, deadline: float, is_set: Callable[[], bool]) -> None:
        pass

    def withdraw(self, delay: Delay) -> None:
        pass

    def choose(
        self,
        count: int,
        describe: Callable[[int], str],
        *,
        rare: bool = False,
        chance: Chance | None = None,
    ) -> int:
        return 0

    @abc.abstractmethod
    def add_callbacks(self, call: Callable[[], None]) -> None:
        """The loop has callbacks to run."""

    @abc.abstractmethod
    def has_steps(self) -> bool:
        """Whether anything can happen without the loop's clock reaching a deadline."""

    @abc.abstractmethod
    def take_steps(self) -> Turn | None:
        """Go on until it is a task's turn, or the clock has moved, or nothing is left."""

    def returned(self) -> None:
        """The program has ended, and the loop has yet to cancel what it left."""

    @contextlib.contextmanager
    def surrounding(self, program: object) -> Iterator[None]:
        __tracebackhide__ = True
        if not isinstance(program, Surrounded):
            yield
            return
        program.set_up()
        try:
            yield
        finally:
            try:
                program.tear_down()
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                self.error = self.error or error

    def perform(self, program: Program) -> None:
        self._thread = threading.get_ident()
        main = functools.partial(self._main, program)
        try:
            with (
                deferring_interrupts(lambda error: self.soon(lambda: self.stop(error))),
                virtual_time(self, self.loop) if self.version >= 4 else contextlib.nullcontext(),
            ):
                contextvars.copy_context().run(self.loop.run, main)
        finally:
            stages.pop(getattr(self.loop, "bridge", None), None)  # type: ignore[arg-type]
            for device in [each for each in ambient.open_devices if each.engine in self._engines]:
                ambient.open_devices.remove(device)
        if (error := self._misuse or _find_interrupt(self.error)) is not None:
            raise error
        for name, kind in _LOOPS.items():
            if name != self._loop_name and any(map(kind.is_missed_by, leaves(self.error))):
                raise UsageError(
                    f"This program uses {name}, but was run under {self._loop_name}. Pass "
                    f'loop="{name}" to explore(), simulate() or the explore marker.'
                ) from self.error

    async def _main(self, program: Program) -> None:
        __tracebackhide__ = True
        stages[self.loop.bridge] = self
        ambient.clear()
        try:
            with kinds.overridden(self._open_backend):
                running = program()
                if inspect.isawaitable(running):
                    self.result = await running
                else:
                    self.refuse(_not_a_program(program))
        except BaseException as error:
            self.stop(error)
        self.returned()
        self.stopping = True

    def _open_backend(self, options: Options) -> kinds.Backend:
        if self._ordering is not None:
            options = attrs.evolve(options, ordering=self._ordering)
        return simulated(options, self)

    def opened(self, engine: Engine) -> None:
        self._engines.append(engine)

    def stop(self, error: BaseException) -> None:
        """Make this the run's outcome, unless it has one, and cancel the program."""
        if self.error is None or _find_interrupt(error):
            self.error = error
        self.stopping = True
        self.loop.cancel()

    def refuse(self, error: Exception) -> None:
        self._misuse = self._misuse or error
        self.stop(error)

    def give_up(self, headline: str) -> None:
        """The program will never end by itself. If this has been said before, it can't at all."""
        if self._stuck:
            raise self.loop.abandon()
        self._stuck = True
        picture = standstill(self.loop, self._engines)
        self.stop(DeadlockError(f"{headline}\n{picture}"))

    def rouse(self) -> None:
        if threading.get_ident() != self._thread:
            self.loop.rouse()

    def can_go_on(self) -> bool:
        return bool(self._chores) or self.has_steps()

    def next_task(self) -> Turn | None:
        if self._idle_since is not None and self.can_go_on():
            self._idle_since = None
        try:
            return self.take_steps()
        except (Exception, KeyboardInterrupt) as error:  # It would end the loop's run untidily.
            self.stop(error)
            return None

    def idle(self, deadline: float) -> float:
        if self._expects_outside(has_timer=deadline < math.inf):
            return _GLANCE
        if deadline < math.inf:
            self.advance_to(deadline)
        else:
            self.give_up("The program can go no further.")
        return 0

    def advance_to(self, seconds: float) -> None:
        """Move the clock to a deadline.

        It goes a hair further where rounding could make a sleep seem to have ended early.
        """
        now = self.seconds
        is_exact = not now or not (now * 1024 % 1 or seconds * 1024 % 1) or self.version < 4
        self.seconds = max(now, seconds if is_exact else seconds + 4 * math.ulp(seconds))

    def block_until(self, deadline: float) -> None:
        self.advance_to(deadline)

    def _expects_outside(self, *, has_timer: bool) -> bool:
        """Whether to wait, in real time, for something that no schedule governs."""
        if has_timer and self._out_of_patience:
            return False
        outside = self.loop.outside()
        if outside == "nothing":
            return bool(self._chores)  # A thread may have left one just before it ended.
        self.waited_outside = True
        if self._idle_since is None:
            self._idle_since = time.monotonic()
        if time.monotonic() - self._idle_since < PATIENCE or (
            outside == "surely" and not has_timer
        ):
            return True
        self._out_of_patience = True
        return False


def _find_interrupt(error: BaseException | None) -> BaseException | None:
    return next((each for each in leaves(error) if isinstance(each, KeyboardInterrupt)), None)


def leaves(error: BaseException | None) -> list[BaseException]:
    """The error, or all those in it if it is a group."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [] if error is None else [error]
