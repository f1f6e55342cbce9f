"""Functions whose task goes on without a thread: async ones, and those that report by callback."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from millstream.base.errors import DTypeError
from millstream.base.native import later
from millstream.base.sites import Site
from millstream.streams.calls.continuation import Continuation
from millstream.streams.calls.functions import FunctionWork
from millstream.streams.core import BaseStream, is_async, mark_running
from millstream.streams.engine.core import Node, running
from millstream.streams.engine.failure import Failure, cancelled
from millstream.streams.engine.loans import Loan
from millstream.streams.engine.work import PENDING
from millstream.streams.task import Task


class Deferred(NamedTuple):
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

    def run(self, node: Node) -> object:
        running.set(node)
        call = functools.partial(self._arguments.call, self._function)
        return Continuation(node, call, self._arguments.close).run(node)

    def interrupt(self, node: Node, abandon: bool) -> bool:
        return True  # It has yet to be spawned, and now never will be.


class DeferredWork(FunctionWork):
    """Starts on a worker, and ends when it is told."""

    _loan: Loan | None = None
    _start_returned = _reported = _resolved = False

    def submit(self, stream: BaseStream, site: Site) -> Task:
        if not self.reads:
            return stream.put(self, site)
        loan = self._loan = Loan(stream.context.engine, site, self.reads)
        task = stream.put(self, site)
        loan.bind(task.node)
        return task

    def run(self, node: Node) -> object:
        mark_running(node)

        def done(result: object = None, *, error: BaseException | None = None) -> None:
            later(self._report, node, result, error)

        try:
            self._arguments.call(self._function, done)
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
            node.engine.resolve(node, None, cancelled(node))
        return abandon

    def _report(self, node: Node, result: object, error: object) -> None:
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
        node.engine.resolve(node, result, error)
        self._resolved = True

    def _end_loan(self) -> None:
        if (loan := self._loan) is not None:
            loan.end()
            self._loan = None
