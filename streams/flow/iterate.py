"""`stream.iterate`: a task for each step of a blocking iterable."""

import contextlib
import contextvars
from collections.abc import Callable, Generator, Iterator
from types import TracebackType
from typing import Any, Protocol, TypeVar

from millstream.base.errors import ClosedError, UsageError
from millstream.base.native import later
from millstream.base.sites import Site, caller
from millstream.streams.checks.awaits import awaiting
from millstream.streams.core import BaseStream, mark_running, name_of, new_call, weigh
from millstream.streams.engine.core import Executor, Node, current_owner, running
from millstream.streams.engine.work import Work
from millstream.streams.flow.abandon import disown
from millstream.streams.flow.results import UNREAD, Left, Results, pop_result
from millstream.streams.loop.interrupts import uninterrupted
from millstream.streams.scope import Scope
from millstream.streams.task import Task
from millstream.streams.wait import until

T = TypeVar("T")

_END = object()


class Steps(Protocol):
    """Where an iteration runs. A step gives its item in a tuple, or else ()."""

    has_ended: bool
    is_remote: bool  # Then, like any call in a process, it never holds up a cancelled caller.

    def open(self) -> None:
        """Its block is being entered."""

    def step(self) -> Work | Node: ...
    def is_suspended(self) -> bool:
        """Whether there may be a generator to close."""

    def closing(self) -> Work | Node: ...
    def retire(self) -> None:
        """No more tasks will come."""


class Iteration(Results[T]):
    def __init__(self, stream: BaseStream, steps: Steps, ahead: int, site: Site) -> None:
        super().__init__(stream, ahead, site)
        self._steps = steps
        self._last: tuple[Node, ...] = ()  # A queue needs telling that the steps go in order.
        self._has_begun = self._has_ended = False

    async def __anext__(self) -> T:
        self._check_inside()
        if self._has_ended:
            raise StopAsyncIteration
        if not self._due:
            self._fill(1)
        taken = [await self._take()]
        self._has_ended = True
        step: tuple[T, ...] = pop_result(taken)
        if not step:
            raise StopAsyncIteration
        self._has_ended = False
        with contextlib.suppress(Exception):  # The call that needs the step will raise it again.
            self._fill(self._ahead)
        return step[0]

    @uninterrupted
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            await super().__aexit__(kind, error, traceback)
        except BaseException:
            self._close_later()
            raise
        presses = 0 if error is None else self._bridge.interruptions(error)
        if isinstance(error, GeneratorExit) or presses > 1:
            self._close_later()
            return
        if self._steps.is_remote:
            await self._close_remotely(error)
            return
        try:
            if self._steps.is_suspended():
                await self._close(error)
        finally:
            self._steps.retire()

    def _start(self) -> None:
        self._steps.open()
        try:
            self._fill(self._ahead)
        except BaseException:
            self._steps.retire()
            raise

    def _fill(self, count: int) -> None:
        while len(self._due) < count and not (self._due and self._steps.has_ended):
            self._due.append(self._owned(self._submit, self._steps.step))

    def _submit(self, make: Callable[[], Work | Node]) -> Task:
        stream = self._stream
        work = make()
        work.exempt = self._has_begun  # A full queue refuses an iteration, but not a part of one.
        task, self._has_begun = stream.put(work, self._site, None, self._last), True
        if stream.lane.track.concurrent:
            self._last = (task.node,)
        return task

    async def _close(self, error: BaseException | None) -> None:
        self._scope = scope = Scope(UNREAD)
        scope.open()
        try:
            task = self._owned(self._submit, self._steps.closing)
            awaiting(task.node)  # Raises if that could never end.
            await until(task.node, True, shield=True)
            if error is None and not task.cancelled():
                task.result()
        except ClosedError:
            pass  # The generator closes when it is dropped.
        finally:
            await scope.leave(Left())

    async def _close_remotely(self, error: BaseException | None) -> None:
        if (task := self._close_later()) is None:
            return
        try:
            if error is None:
                await task
            elif not self._bridge.is_cancellation(error):
                await until(task.node, True)
        finally:
            disown(task)

    def _close_later(self) -> Task | None:
        """The task is the device's, so that no scope cancels it."""
        context = contextvars.copy_context()
        context.run(current_owner.set, None)
        with contextlib.suppress(ClosedError, UsageError):  # A finalizer may be on any thread.
            if self._steps.is_suspended():
                task = context.run(self._submit, self._steps.closing)
                task.node.watch(self._steps.retire, True)
                return task
        later(self._steps.retire)
        return None


class ThreadSteps:
    """The steps share a thread that runs nothing else, since a generator may keep state there.

    They share one context too, as they would in a `for` loop.
    """

    def __init__(
        self, stream: BaseStream, source: object, args: tuple[object, ...] | None, pinned: bool
    ) -> None:
        """With `args`, the source is a function that returns the iterable."""
        self.__name__ = name_of(source)
        self.has_ended = self.is_remote = False
        self._stream = stream
        self._pinned = pinned
        self._source: Any = source
        self._is_made = args is None
        self._args = args  # For the first step.
        self._iterator: Iterator[object] | None = None
        self._context: contextvars.Context | None = None
        self._thread: Executor | None = None  # None if that is the stream's own, or simulated.

    def open(self) -> None:
        executor = self._stream.context.engine.executor
        if executor.has_threads and not self._pinned:
            self._thread = executor.set_apart(1)

    def step(self) -> Node:
        args, self._args = self._args, None
        return self._call(self) if args is None else self._call(self, self._snapshot(args))

    def closing(self) -> Node:
        return self._call(self.close)

    def is_suspended(self) -> bool:
        generator = self._source if self._iterator is None else self._iterator
        return isinstance(generator, Generator) and not self.has_ended

    def retire(self) -> None:
        if self._thread is not None:
            self._thread.retire()

    def _snapshot(self, args: tuple[object, ...]) -> object:
        """A generator outlasts the step that is lent a buffer, and so it gets a copy."""
        return (
            args if weigh(args) >= 0 else self._stream.put(self._call(arguments, *args), caller())
        )

    def _call(self, function: Callable[..., object], *args: object) -> Node:
        call = new_call(self._stream, function, args, {})
        if self._thread is not None:
            call.executor = self._thread
        return call

    # On its thread.

    def __call__(self, args: tuple[object, ...] | None = None) -> object:
        """The item is in a tuple so that none is taken for a coroutine to await."""
        if self.has_ended or (args is None and not self._is_made):  # The first step was skipped.
            return ()
        return self._in_context(self._step, args)

    def close(self) -> None:
        generator: Any = self._source if self._iterator is None else self._iterator
        self._in_context(generator.close)

    def _in_context(self, function: Callable[..., object], *args: object) -> object:
        if self._context is None:
            self._context = contextvars.copy_context()
        elif (node := running.get()) is not None:
            self._context.run(mark_running, node)
        return self._context.run(function, *args)

    def _step(self, args: tuple[object, ...] | None) -> object:
        item = _END
        try:
            if args is not None:
                self._source, self._is_made = self._source(*args), True
            if self._iterator is None:
                self._iterator = iter(self._source)
            item = next(self._iterator, _END)
        finally:
            self.has_ended = item is _END
        return () if item is _END else (item,)


def arguments(*args: object) -> tuple[object, ...]:
    """Its name shows in traces. As a result, they are copies of the buffers' arrays."""
    return args
