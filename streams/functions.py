"""The three kinds of function that can be a task: plain, async and deferred."""

import contextvars
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from millstream.base.errors import DTypeError, TaskCancelled
from millstream.base.sites import Site, where
from millstream.memory import marks
from millstream.memory.history import Storage
from millstream.streams import ambient
from millstream.streams.arguments import Arguments
from millstream.streams.core import Core
from millstream.streams.failure import Failure, cancelled
from millstream.streams.node import Node
from millstream.streams.work import HOLD, PENDING, Marker, Work
from millstream.tracing.records import Label

if TYPE_CHECKING:
    from millstream.streams.stream import Stream

_NATIVE = frozenset({types.BuiltinFunctionType, np.ufunc, type})


@attrs.frozen
class Deferred:
    """A function that reports its end by callback. See `deferred`."""

    start: Callable[..., object]


def deferred(start: Callable[..., object]) -> Deferred:
    """Wrap a library that reports by callback, for `stream.submit`.

    `start(done, *args)` runs on a worker and returns. The task holds no thread after that, and ends
    when any thread calls `done(result)` or `done(error=exc)`. Later calls are ignored.
    """
    if not callable(start) or _is_async(start):
        raise DTypeError(f"ms.deferred() takes a plain function start(done, ...), not {start!r}.")
    return Deferred(start)


def function_work(function: object, arguments: Arguments) -> "FunctionWork":
    if isinstance(function, Deferred):
        return DeferredWork(function.start, arguments)
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise DTypeError(
            f"Can't submit {function!r}, which is not callable. "
            "Pass the function and then its arguments: submit(f, x), not submit(f(x))."
        )
    return (AsyncWork if _is_async(function) else FunctionWork)(function, arguments)


def _is_async(function: object) -> bool:
    # The common kinds first, since `inspect` takes as long as all the rest of a submit.
    if type(function) in _NATIVE:
        return False
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is types.FunctionType and not function.__dict__:
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    return inspect.iscoroutinefunction(function)


def _name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


class FunctionWork(Work):
    """Runs on a worker."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self.label = Label(_name(function), "function", arguments.layouts, arguments.nbytes)
        self.reads, self.writes, self.inputs = arguments.reads, arguments.writes, arguments.inputs
        self._function = function
        self._arguments = arguments

    def submit(self, stream: "Stream", site: Site) -> Node:
        return stream._enqueue(self, site, self._arguments.after)

    def run(self, node: Node) -> object:
        ambient.enter_task(node)
        args, kwargs = self._arguments.open()
        result = self._function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result.close()
            raise DTypeError(
                f"{self.label.name!r} is a plain function, but returned a coroutine. Submit the "
                "async function itself, with its arguments or through functools.partial."
            )
        return self._arguments.close(result)

    def release(self) -> None:
        self.reads = self.writes = self.inputs = ()
        del self._function, self._arguments


class AsyncWork(FunctionWork):
    """Runs on the loop."""

    light = True
    _cancel: Callable[[], object] | None = None

    def run(self, node: Node) -> object:
        ambient.enter_task(node)
        node.lane.core.bridge.post(self._spawn, node, contextvars.copy_context())
        return PENDING

    def _spawn(self, node: Node, context: contextvars.Context) -> None:
        core = node.lane.core

        def on_exit(result: object, error: BaseException | None, was_cancelled: bool) -> None:
            self._cancel = None
            if was_cancelled:
                node.cancel_requested, error = True, cancelled(node)
            core.resolve(node, result, error)

        if node.cancel_requested:
            on_exit(None, None, True)
        else:
            self._cancel = core.bridge.spawn(self._call, context, on_exit)

    async def _call(self) -> object:
        args, kwargs = self._arguments.open()
        return self._arguments.close(await self._function(*args, **kwargs))

    def interrupt(self, node: Node, *, abandon: bool) -> bool:
        if self._cancel is not None:
            self._cancel()
            self._cancel = None  # Once is enough: asyncio would interrupt its clean-up again.
        return True


class Loan:
    """Memory lent to code that may outlast its task, if the task's scope abandons it.

    Until `end`, the pool treats the memory as in use, even by the stream that the task was on.
    """

    def __init__(self, work: Work, core: Core, site: Site, storages: Sequence[Storage]) -> None:
        self._hold = Node(Marker(HOLD), core.lone_lane(), site, core.root)
        self._regions = (*work.reads, *work.writes)
        self._fence: Failure | None = None
        for storage in storages:
            storage.hold(self._hold)

    def bind(self, node: Node) -> None:
        """Let a search for deadlocks see whose the loan is."""
        if not self._hold.done:
            self._hold.deps = (node,)

    def abandon(self, node: Node) -> None:
        """The task ends now, so later writers no longer wait for it. They are refused instead."""
        if self._fence is None:
            self._fence = Failure(
                TaskCancelled(
                    f"{node}, submitted at {where(node.site)}, was abandoned and may still be "
                    "using these bytes. They can be written again once it has reported its end."
                )
            )
            marks.fence(self._regions, self._fence)
            if self._hold.done:
                self.end()

    def end(self) -> None:
        """From any thread, any number of times."""
        self._hold.deps = ()
        self._hold.lane.core.end_hold(self._hold)
        if self._fence is not None:
            marks.lift(self._regions, self._fence)


class DeferredWork(FunctionWork):
    """Starts on a worker, and ends when it is told."""

    loan: Loan | None = None
    _start_returned = _reported = False

    def submit(self, stream: "Stream", site: Site) -> Node:
        if not self.reads:
            return super().submit(stream, site)
        loan = self.loan = Loan(self, stream._core, site, self._arguments.storages)
        try:
            node = super().submit(stream, site)
        except BaseException:
            self._end_loan()
            raise
        loan.bind(node)
        return node

    def run(self, node: Node) -> object:
        ambient.enter_task(node)
        arguments = self._arguments

        def done(result: object = None, *, error: BaseException | None = None) -> None:
            if self._reported:
                return
            if error is not None and not isinstance(error, BaseException):
                error = DTypeError(f"done(error=...) takes an exception, not {error!r}.")
            try:
                result = None if error else arguments.close(result)
            except Exception as closing:
                error = closing
            self._reported = True
            if self._start_returned:
                self._end_loan()
            node.lane.core.resolve(node, result, error)

        try:
            args, kwargs = arguments.open()
            self._function(done, *args, **kwargs)
        except BaseException:
            self._reported = True
            raise
        finally:
            self._start_returned = True
            if self._reported:
                self._end_loan()
        return PENDING

    def forgo(self, node: Node, failure: Failure) -> None:
        self._end_loan()

    def interrupt(self, node: Node, *, abandon: bool) -> bool:
        if abandon:
            if (loan := self.loan) is not None:
                loan.abandon(node)
            node.lane.core.resolve(node, error=cancelled(node))
        return abandon

    def _end_loan(self) -> None:
        loan, self.loan = self.loan, None
        if loan is not None:
            loan.end()
