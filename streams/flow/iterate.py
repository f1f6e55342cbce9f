"""`stream.iterate` and `stream.map`: blocks that keep some tasks ahead of an `async for`."""

import contextlib
import contextvars
from collections import OrderedDict, deque
from collections.abc import AsyncIterable, Callable, Generator, Iterable, Iterator
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from millstream.base.errors import ClosedError, DTypeError, UsageError
from millstream.base.log import log_error
from millstream.base.native import later
from millstream.base.sites import Site
from millstream.streams.checks.awaits import awaiting
from millstream.streams.core import BaseStream, mark_running, new_call, submit_at
from millstream.streams.engine.core import Executor, Node, Owner, current_owner, running
from millstream.streams.loop.bridge import Flag
from millstream.streams.loop.interrupts import uninterrupted
from millstream.streams.scope import Scope
from millstream.streams.task import Task
from millstream.streams.wait import until

T = TypeVar("T")

_END: Any = object()
_UNREAD = "its `async with` block was left before its result was read"


class _Left(Exception):
    """Why a block's remaining tasks are cancelled."""


class Results(Generic[T]):
    """Use it as `async with ... as results: async for result in results:`.

    Its tasks are in a scope of its own, so that a failure waits for the `async for` to come to it.
    """

    def __init__(self, stream: BaseStream, ahead: int, site: Site) -> None:
        self._stream = stream
        self._bridge = stream.context.engine.bridge
        self._ahead = ahead
        self._site = site
        self._scope = Scope(_UNREAD)
        self._entered = False
        self._due: deque[Task] = deque()  # In the order that they are to be delivered.

    async def __aenter__(self) -> Self:
        if self._entered:
            raise UsageError("This block can be entered only once. Make another.")
        self._stream.context.engine.check_open()
        self._entered = True
        self._scope.open()
        try:
            self._start()
        except BaseException as error:
            await self._scope.leave(error)
            raise
        return self

    @uninterrupted
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._due.clear()
        await self._scope.leave(_Left() if error is None else error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        raise NotImplementedError

    def _start(self) -> None:
        raise NotImplementedError

    def _check_inside(self) -> None:
        if not self._scope.id:
            raise UsageError(
                "These results can be read only inside their block, as in "
                "`async with stream.map(...) as results: async for result in results:`."
            )

    def _owned(self, submit: Callable[..., Task], *args: Any) -> Task:
        """The scope owns this task, but not those that the task submits in its copy of the context.

        An owner that is not open stands for its parent, which is the scope just for now.
        """
        deputy, outer = Owner(), current_owner.get()
        deputy.parent = self._scope
        token = current_owner.set(deputy)
        try:
            return submit(*args)
        finally:
            current_owner.reset(token)
            deputy.parent = outer

    async def _take(self) -> Task:
        """The first task that is due, once it is over. It stays due if this is cancelled."""
        task = self._due.popleft()
        try:
            await until(task.node, True)
        except BaseException:
            self._due.appendleft(task)
            raise
        return task


class Iteration(Results[T]):
    """Its steps share a thread that runs nothing else, since a generator may keep state there."""

    def __init__(
        self, stream: BaseStream, iterable: Iterable[T], ahead: int, site: Site, *, pinned: bool
    ) -> None:
        super().__init__(stream, ahead, site)
        self._pinned = pinned
        self._thread: Executor | None = None  # None if that is the stream's own, or simulated.
        if not _is_iterable(iterable):
            raise DTypeError(
                f"iterate() takes a blocking iterable, not {iterable!r}. Call a generator function "
                "first, and use `async for` directly on an async iterable."
            )
        self._steps = _Steps(iterable)
        self._last: tuple[Node, ...] = ()  # A queue needs telling that the steps go in order.
        self._has_ended = False

    async def __anext__(self) -> T:
        self._check_inside()
        if self._has_ended:
            raise StopAsyncIteration
        if not self._due:
            self._fill(1)
        taken = [await self._take()]
        self._has_ended = True
        step: tuple[T, ...] = _pop_result(taken)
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
        try:
            if self._steps.is_suspended():
                await self._close(error)
        finally:
            self._retire()

    def _start(self) -> None:
        executor = self._stream.context.engine.executor
        if executor.has_threads and not self._pinned:
            self._thread = executor.set_apart(1)
        try:
            self._fill(self._ahead)
        except BaseException:
            self._retire()
            raise

    def _retire(self) -> None:
        if self._thread is not None:
            self._thread.retire()

    def _fill(self, count: int) -> None:
        while len(self._due) < count and not (self._due and self._steps.has_ended):
            self._due.append(self._owned(self._submit, self._steps))

    def _submit(self, function: Callable[[], object]) -> Task:
        stream, site = self._stream, self._site
        call = new_call(stream, function, (), {})
        if self._thread is not None:
            call.executor = self._thread
        task = stream.put(call, site, None, self._last)
        if stream.lane.track.concurrent:
            self._last = (task.node,)
        return task

    async def _close(self, error: BaseException | None) -> None:
        self._scope = scope = Scope(_UNREAD)
        scope.open()
        try:
            task = self._owned(self._submit, self._steps.close)
            awaiting(task.node)  # Raises if that could never end.
            await until(task.node, True, shield=True)
            if error is None and not task.cancelled():
                task.result()
        except ClosedError:
            pass  # The generator closes when it is dropped.
        finally:
            await scope.leave(_Left())

    def _close_later(self) -> None:
        """For a block that can't wait. The task is the device's, so that no scope cancels it."""
        context = contextvars.copy_context()
        context.run(current_owner.set, None)
        with contextlib.suppress(ClosedError, UsageError):  # A finalizer may be on any thread.
            if self._steps.is_suspended():
                context.run(self._submit, self._steps.close).node.watch(self._retire, True)
                return
        later(self._retire)


class _Steps:
    """An iterable, on its stream. All steps share one context, as they would in a `for` loop."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.__name__ = getattr(iterable, "__name__", type(iterable).__name__)
        self.has_ended = False
        self._iterable = iterable
        self._iterator: Iterator[Any] | None = None
        self._context: contextvars.Context | None = None

    def __call__(self) -> Any:
        """The next item, in a tuple so that none is taken for a coroutine to await. Or else ()."""
        return () if self.has_ended else self._in_context(self._step)

    def is_suspended(self) -> bool:
        generator = self._iterable if self._iterator is None else self._iterator
        return isinstance(generator, Generator) and not self.has_ended

    def close(self) -> None:
        generator: Any = self._iterable if self._iterator is None else self._iterator
        self._in_context(generator.close)

    def _in_context(self, function: Callable[[], Any]) -> Any:
        if self._context is None:
            self._context = contextvars.copy_context()
        elif (node := running.get()) is not None:
            self._context.run(mark_running, node)
        return self._context.run(function)

    def _step(self) -> Any:
        item = _END
        try:
            if self._iterator is None:
                self._iterator = iter(self._iterable)
            item = next(self._iterator, _END)
        finally:
            self.has_ended = item is _END
        return () if item is _END else (item,)


class Mapping(Results[T]):
    """A plain iterable is read by the `async for` itself. An async one has a task to read it, so
    that results are delivered while it waits."""

    def __init__(
        self, stream: BaseStream, work: Any, items: Any, ordered: bool, ahead: int, site: Site
    ) -> None:
        super().__init__(stream, ahead, site)
        if not (isinstance(items, AsyncIterable) or _is_iterable(items)):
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
        result: T = _pop_result(taken)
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
                log_error("Reading the items of map() failed, and %s.", _UNREAD, error=self._error)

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


def _pop_result(taken: list[Task]) -> Any:
    """No frame has a name for the task, or its error's traceback would lead back to the error."""
    node = taken[0].node
    try:
        return taken.pop().result()
    except StopAsyncIteration as error:  # It would pass for the end of the results.
        raise RuntimeError(f"{node} raised StopAsyncIteration.") from error


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")
