"""`stream.map`: a task for each item of an iterable."""

import contextvars
from collections import OrderedDict
from collections.abc import AsyncIterable, Callable
from types import TracebackType
from typing import Any, TypeVar

from millstream.base.errors import DTypeError
from millstream.base.log import log_error
from millstream.base.sites import Site
from millstream.streams.checks.awaits import awaiting
from millstream.streams.core import BaseStream, submit_at
from millstream.streams.flow.results import UNREAD, Results, is_iterable, pop_result
from millstream.streams.loop.bridge import Flag
from millstream.streams.loop.interrupts import uninterrupted
from millstream.streams.task import Task

T = TypeVar("T")

_END = object()


class Mapping(Results[T]):
    """A plain iterable is read by the `async for` itself. An async one has a task to read it, so
    that results are delivered while it waits."""

    def __init__(
        self, stream: BaseStream, work: Any, items: Any, ordered: bool, ahead: int, site: Site
    ) -> None:
        super().__init__(stream, ahead, site)
        if not (isinstance(items, AsyncIterable) or is_iterable(items)):
            raise DTypeError(f"map() takes a plain or async iterable of items, not {items!r}.")
        self._work = work
        self._items = items
        self._ordered = ordered
        self._undelivered: dict[Task, None] = {}
        self._is_reading = True
        self._error: BaseException | None = None  # What ended the reading. It is delivered last.
        self._stop_reader: Callable[[], object] | None = None
        self._consumers: OrderedDict[Flag, None] = OrderedDict()  # Those that wait for a result.
        self._change: Flag | None = None  # For the reader's task, and whoever awaits its end.

    async def __anext__(self) -> T:
        self._check_inside()
        try:
            while not self._due:
                if not (self._is_reading or self._undelivered):
                    raise self._ending()
                if self._undelivered:
                    awaiting(next(iter(self._undelivered)).node)  # Raises if that could never end.
                await self._wait_for_news()
            taken = [await self._take()]
            del self._undelivered[taken[0]]
            if self._stop_reader is None:
                self._read()
        finally:
            self._announce()
        result: T = pop_result(taken)
        return result

    def _ending(self) -> BaseException:
        error, self._error = self._error, None
        return StopAsyncIteration() if error is None else error

    async def _wait_for_news(self) -> None:
        flag = self._bridge.flag()
        self._consumers[flag] = None
        try:
            await flag.wait()
        finally:
            self._consumers.pop(flag, None)

    @uninterrupted
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._stop_reader is not None and self._is_reading:
                self._scope.cancel()
                self._stop_reader()
                while self._is_reading and not isinstance(error, GeneratorExit):
                    await self._bridge.wait_shielded(self._next_change())
        finally:
            await super().__aexit__(kind, error, traceback)
            self._undelivered.clear()
            self._announce()
            if self._error is not None:
                log_error("Reading the items of map() failed, and %s.", UNREAD, error=self._error)

    def _start(self) -> None:
        if isinstance(self._items, AsyncIterable):
            context = contextvars.copy_context()
            self._stop_reader = self._bridge.spawn(self._read_async, context, self._on_exit)
        else:
            self._items = iter(self._items)
            self._read()

    def _read(self) -> None:
        try:
            while self._is_reading and len(self._undelivered) < self._ahead:
                if (item := next(self._items, _END)) is _END:
                    self._is_reading = False
                else:
                    self._submit(item)
        except Exception as error:
            self._is_reading, self._error = False, error

    async def _read_async(self) -> None:
        async for item in self._items:
            self._submit(item)
            del item
            while len(self._undelivered) >= self._ahead:
                await self._next_change().wait()

    def _on_exit(self, result: object, error: BaseException | None, was_cancelled: bool) -> None:
        self._is_reading, self._error = False, error
        self._announce()

    def _submit(self, item: object) -> None:
        task = self._owned(submit_at, self._stream, self._work, (item,), {}, self._site)
        self._undelivered[task] = None
        if self._ordered:
            self._make_due(task)
        else:
            task.add_done_callback(self._make_due)

    def _make_due(self, task: Task) -> None:
        self._due.append(task)
        self._announce()

    def _announce(self) -> None:
        """It wakes one consumer, which announces again as it leaves, however it does."""
        if self._consumers and (self._due or not (self._is_reading or self._undelivered)):
            self._consumers.popitem(last=False)[0].set()
        if self._change is not None:
            self._change.set()
            self._change = None

    def _next_change(self) -> Flag:
        if self._change is None:
            self._change = self._bridge.flag()
        return self._change
