"""One run of a program, under trio with a virtual clock and with every device simulated."""

import abc
import asyncio
import contextlib
import contextvars
import functools
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeAlias, TypeVar

import attrs
import trio
from trio.lowlevel import Task

from millstream.base.errors import DeadlockError, DTypeError
from millstream.scheduler import backends
from millstream.scheduler.options import Options
from millstream.scheduler.simulator import simulated
from millstream.scheduler.simulator.world import World
from millstream.streams import ambient
from millstream.streams.engine.engine import Engine
from millstream.streams.loop.trio_bridge import TrioBridge
from millstream.testing.reports import standstill
from millstream.testing.trio_loop import Loop

T = TypeVar("T")
Program: TypeAlias = Callable[[], Awaitable[Any]]
Ordering: TypeAlias = Literal["auto", "explicit"]

_PATIENCE = 2.0  # Real seconds for a real thread or I/O to wake a program that is otherwise stuck.
_GLANCE = 0.01


def check_program(program: object) -> None:
    if inspect.iscoroutine(program):
        program.close()
        raise DTypeError("Pass the async function itself, as in explore(main), and don't call it.")
    try:
        with contextlib.suppress(ValueError):  # It has no signature to check.
            inspect.signature(program).bind()  # type: ignore[arg-type]
    except TypeError:
        raise _not_a_program(program) from None


def _not_a_program(program: object) -> DTypeError:
    return DTypeError(
        f"A program is an async function of no arguments, unlike {program!r}. "
        "Give it its arguments with functools.partial."
    )


def off_loop(function: Callable[[], T]) -> T:
    """Call a function that runs trio: on another thread, if this one is running a loop already."""
    if not trio.lowlevel.in_trio_run() and asyncio._get_running_loop() is None:
        return function()
    with ThreadPoolExecutor(1, "simulation") as thread:
        return thread.submit(contextvars.copy_context().run, function).result()


class _Bridge(TrioBridge):
    """Hands the loop's callbacks to the stage, which would otherwise reach it through a socket."""

    def __init__(self, stage: "Stage") -> None:
        super().__init__()
        self._stage = stage

    def _call_soon(self, function: Callable[[], None]) -> None:
        self._stage.soon(functools.partial(self._stage.add_callbacks, function))


class Stage(World):
    """Sees the program to its end, or to where it is stuck. A subclass decides the order."""

    def __init__(self, ordering: Ordering | None = None) -> None:
        super().__init__()
        self.seconds = 0.0
        self.result: Any = None
        self.error: BaseException | None = None
        self.stopping = False  # The outcome is settled, and what is left is cleaning up.
        self.waited_outside = False
        self._ordering = ordering
        self._engines: list[Engine] = []
        self._loop = Loop(self)
        self._scope = trio.CancelScope()
        self._misuse: BaseException | None = None
        self._stuck = False
        self._idle_since: float | None = None
        self._out_of_patience = False

    @abc.abstractmethod
    def add_task(self, task: Task) -> None: ...

    @abc.abstractmethod
    def add_callbacks(self, call: Callable[[], None]) -> None:
        """The loop has callbacks to run."""

    @abc.abstractmethod
    def has_steps(self) -> bool:
        """Whether anything can happen without trio's clock reaching a deadline."""

    @abc.abstractmethod
    def take_steps(self) -> Task | None:
        """Go on until it is a task's turn, or the clock has moved, or nothing is left."""

    def returned(self) -> None:
        """The program has ended, and trio has yet to cancel what it left."""

    def perform(self, program: Program) -> None:
        self._thread = threading.get_ident()
        self._threads = set(threading.enumerate())
        try:
            contextvars.copy_context().run(self._loop.run, functools.partial(self._main, program))
        finally:
            for device in [each for each in ambient.open_devices if each.engine in self._engines]:
                ambient.open_devices.remove(device)
        if (error := self._misuse or _find_interrupt(self.error)) is not None:
            raise error

    async def _main(self, program: Program) -> None:
        __tracebackhide__ = True
        self._token = trio.lowlevel.current_trio_token()
        _Bridge(self).install()
        ambient.clear()
        try:
            with self._scope, backends.overridden(self._open_backend):
                running = program()
                if inspect.isawaitable(running):
                    self.result = await running
                else:
                    self._misuse = _not_a_program(program)
        except BaseException as error:
            self.stop(error)
        self.returned()
        self.stopping = True

    def _open_backend(self, options: Options) -> backends.Backend:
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
        self._scope.cancel()

    def give_up(self, headline: str) -> None:
        """The program will never end by itself. If this has been said before, it can't at all."""
        if self._stuck:
            raise self._loop.abandon()
        self._stuck = True
        picture = standstill(self._loop.tasks(), self._engines)
        self.stop(DeadlockError(f"{headline}\n{picture}"))

    def rouse(self) -> None:
        if threading.get_ident() != self._thread:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self.do_chores)

    def can_go_on(self) -> bool:
        return bool(self._chores) or self.has_steps()

    def next_task(self) -> Task | None:
        if self.can_go_on():
            self._idle_since = None
        try:
            return self.take_steps()
        except (Exception, KeyboardInterrupt) as error:  # It would end trio's run untidily.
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
        self.seconds = seconds

    def _expects_outside(self, *, has_timer: bool) -> bool:
        """Whether to wait, in real time, for something that no schedule governs."""
        if has_timer and self._out_of_patience:
            return False
        in_threads = trio.to_thread.current_default_thread_limiter().borrowed_tokens
        started = set(threading.enumerate()) - self._threads
        # Trio's workers bear this name only while they have nothing to do.
        busy = any(not thread.name.startswith("Trio thread") for thread in started)
        if not (in_threads or busy or self._loop.awaits_io()):
            return bool(self._chores)  # A thread may have left one just before it ended.
        self.waited_outside = True
        if self._idle_since is None:
            self._idle_since = time.monotonic()
        if time.monotonic() - self._idle_since < _PATIENCE or (in_threads and not has_timer):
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
