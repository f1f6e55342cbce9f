"""Functions whose task goes on without a thread: async ones, and those that report by callback."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import attrs

from millstream.base.errors import DTypeError
from millstream.base.locks import later
from millstream.base.sites import Site
from millstream.streams.checks.awaits import current_body
from millstream.streams.context import BaseStream
from millstream.streams.engine.failure import Failure, cancelled
from millstream.streams.engine.loans import Loan
from millstream.streams.engine.node import Node, running
from millstream.streams.engine.work import PENDING
from millstream.streams.functions import FunctionWork, is_async
from millstream.streams.task import Task


@attrs.frozen
class Deferred:
    """A function that reports its end by callback. See `deferred`."""

    start: Callable[..., object]


def deferred(start: Callable[..., object]) -> Deferred:
    """Wrap a library that reports by callback, for `stream.submit`.

    `start(done, *args)` runs on a worker and returns. The task holds no thread after that, and ends
    when any thread calls `done(result)` or `done(error=exc)`. Later calls are ignored.
    """
    if not callable(start) or is_async(start):
        raise DTypeError(f"ms.deferred() takes a plain function start(done, ...), not {start!r}.")
    return Deferred(start)


class AsyncWork(FunctionWork):
    """Runs on the loop."""

    _cancel: Callable[[], object] | None = None
    _spawned = False

    def run(self, node: Node) -> object:
        running.set(node)
        node.lane.engine.bridge.post(self._spawn, node, contextvars.copy_context())
        return PENDING

    def interrupt(self, node: Node, abandon: bool) -> bool:
        if self._cancel is not None:
            self._cancel()
            self._cancel = None  # Once is enough: asyncio would interrupt its clean-up again.
        return True

    def _spawn(self, node: Node, context: contextvars.Context) -> None:
        if self._spawned:
            return
        on_exit = functools.partial(self._on_exit, node)
        if node.cancel_requested:
            on_exit(None, None, True)
        else:
            body = functools.partial(self._call, node)
            self._cancel = node.lane.engine.bridge.spawn(body, context, on_exit)
        self._spawned = True

    async def _call(self, node: Node) -> object:
        current_body.set((node, node.lane.engine.bridge.body()))
        try:
            return self._arguments.close(await self._arguments.call(self._function, ()))
        finally:
            current_body.set(None)  # The loop's task and its context would hold each other.

    def _on_exit(
        self, node: Node, result: object, error: BaseException | None, was_cancelled: bool
    ) -> None:
        self._cancel = None
        node.lane.engine.resolve(
            node, result, Failure.cancellation(node) if was_cancelled else error
        )


class DeferredWork(FunctionWork):
    """Starts on a worker, and ends when it is told."""

    _loan: Loan | None = None
    _start_returned = _reported = _resolved = False

    def submit(self, stream: BaseStream, site: Site) -> Task:
        if not self.reads:
            return stream._put(self, site)
        loan = self._loan = Loan(stream._context.engine, site, self.reads)
        task = stream._put(self, site)
        loan.bind(task._node)
        return task

    def run(self, node: Node) -> object:
        running.set(node)

        def done(result: object = None, *, error: BaseException | None = None) -> None:
            later(self._report, node, result, error)

        try:
            self._arguments.call(self._function, (done,))
        except BaseException:
            self._reported = self._resolved = True
            raise
        finally:
            self._start_returned = True
            if self._reported:
                self._end_loan()
        return PENDING

    def release(self) -> None:
        if self._start_returned:  # If it was abandoned, its worker may be about to call it.
            super().release()

    def forgo(self, node: Node, failure: Failure) -> None:
        self._end_loan()

    def interrupt(self, node: Node, abandon: bool) -> bool:
        if abandon:
            if (loan := self._loan) is not None:
                loan.abandon(node)
            node.lane.engine.resolve(node, None, cancelled(node))
        return abandon

    def _report(self, node: Node, result: object, error: Any) -> None:
        """Only the first call counts, but a later one completes it if Ctrl-C has cut that short."""
        if self._resolved:
            return
        if error is not None and not isinstance(error, BaseException):
            error = DTypeError(f"done(error=...) takes an exception, not {error!r}.")
        try:
            result = self._arguments.close(result) if error is None else None
        except Exception as closing:
            error = closing
        self._reported = True
        if self._start_returned:
            self._end_loan()
        node.lane.engine.resolve(node, result, error)
        self._resolved = True

    def _end_loan(self) -> None:
        if (loan := self._loan) is not None:
            loan.end()
            self._loan = None
