"""Streams: queues whose tasks run one at a time, in order."""

from __future__ import annotations

import concurrent.futures
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast, overload

from millstream.base.errors import DTypeError, UsageError
from millstream.base.options import at_least, seconds
from millstream.base.sites import Site, caller
from millstream.base.surface import Public
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.streams import ambient
from millstream.streams.backpressure import Room, Throttle
from millstream.streams.calls.async_functions import AsyncWork, Deferred, DeferredWork
from millstream.streams.calls.functions import not_callable
from millstream.streams.checks.awaits import awaiting
from millstream.streams.context import DeviceContext
from millstream.streams.copies.transfers import Download, UploadRequest
from millstream.streams.core import (
    Arguments,
    BaseStream,
    Launchable,
    as_of_now,
    is_async,
    submit_at,
)
from millstream.streams.engine.core import Lane, Node, Wait, current_body, next_id
from millstream.streams.engine.retirement import retire_with
from millstream.streams.engine.work import Kind, Placement, marker
from millstream.streams.flow.abandon import abandon
from millstream.streams.flow.batch import Batcher
from millstream.streams.flow.iterate import Iteration, Steps, ThreadSteps
from millstream.streams.flow.map import Mapping
from millstream.streams.flow.results import Results, is_iterable
from millstream.streams.observers import see, see_backlog_below
from millstream.streams.scope import first_failure
from millstream.streams.statistics import StreamStatistics
from millstream.streams.task import Event, Task
from millstream.streams.wait import until
from millstream.tracing.record.records import Track

if TYPE_CHECKING:
    from millstream.streams.calls.signatures import (
        Answers,
        Async,
        Items,
        Run,
        Submit,
        SubmitThreadsafe,
    )

A = TypeVar("A")
T = TypeVar("T")


def current_stream(device: Any = None) -> Stream:
    """The ambient stream if it is on `device`, else that device's default stream."""
    return cast(Stream, ambient.stream(None if device is None else device.context))


async def run(
    stream: Stream | Callable[[], Stream],
    work: object,
    args: tuple[object, ...],
    kwargs: dict[str, Any],
    site: Site,
) -> Any:
    """`stream.run`, for a call that was made at `site`. The stream may be yet to be found."""
    if not isinstance(stream, BaseStream):
        stream = stream()
    if (check_cancelled := stream.context.engine.bridge.check_cancelled) is not None:
        stream.context.engine.check_open()
        await check_cancelled()
    task = submit_at(stream, work, args, kwargs, site)
    try:
        # This is `await task` written out, since each layer of awaiting shows with many clients.
        with Wait(task.node, True, True) as over:
            await over
        return task.take()
    except BaseException:
        abandon(task)
        del task, args, kwargs  # The traceback holds this frame, and the task the exception.
        raise


class Stream(BaseStream, metaclass=Public):
    """A queue of tasks that run one at a time, in order. Made by `device.stream()`.

    `with stream:` makes it the ambient stream of the current async task.
    """

    def __init__(self, context: DeviceContext, track: Track, priority: int, pinned: bool) -> None:
        engine, threads = context.engine, None
        if pinned and engine.executor.has_threads:  # The simulator runs all on one thread anyway.
            threads = engine.executor.set_apart(1)
        self._open(context, Lane(engine, track, priority, executor=threads), pinned)
        if threads is not None:
            retire_with(self, self.lane, threads.retire)

    def _open(self, context: DeviceContext, lane: Lane, pinned: bool) -> None:
        super().__init__(context, lane)
        self._engine = context.engine
        self._pinned = pinned
        self._throttle: Throttle | None = None

    @property
    def device(self) -> Any:
        """The `ms.Device` that it belongs to."""
        return self.context.device

    @property
    def name(self) -> str:
        return self.lane.track.name

    @property
    def priority(self) -> int:
        return self.lane.priority

    def __enter__(self) -> Self:
        self._engine.check_open()
        ambient.enter_stream(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        ambient.leave_stream()

    submit = cast("Submit", BaseStream.submit)
    _run = run
    run = cast("Run", BaseStream.run)

    def _submit_with_work(self, work: object, arguments: Arguments, site: Site) -> Task:
        """Submit what is neither a kernel nor a plain call on a worker."""
        if isinstance(work, Deferred):
            return DeferredWork(work.start, arguments, Placement.WORKER).submit(self, site)
        if not callable(work):
            raise not_callable(work)
        if is_async(work):
            return self.put(AsyncWork(work, arguments, Placement.LOOP), site)
        assert self.remote is not None
        return self.put(self.remote(work, arguments), site)

    if TYPE_CHECKING:
        submit_threadsafe: SubmitThreadsafe
    else:

        def submit_threadsafe(self, work, /, *args, **kwargs):
            """`submit`, from any thread. The future gets the task's outcome, and can cancel it."""
            return self._submit_threadsafe(work, args, kwargs, caller())

    def _submit_threadsafe(
        self, work: object, args: tuple[object, ...], kwargs: dict[str, Any], site: Site
    ) -> concurrent.futures.Future[Any]:
        self._engine.check_process()
        for witness in self._engine.witnesses:
            witness.hooked()
        keep = self.context.keep if isinstance(work, Launchable) else as_of_now
        args, kwargs = keep((args, kwargs))
        return self.context.entrance.submit(lambda: submit_at(self, work, args, kwargs, site))

    @overload
    def iterate(self, iterable: Iterable[T], *, ahead: int = ...) -> Results[T]: ...
    @overload
    def iterate(
        self, function: Callable[..., Iterable[T]], /, *args: object, ahead: int = ...
    ) -> Results[T]: ...
    def iterate(self, iterable: object, *args: object, ahead: int = 1) -> Results[Any]:
        """`async with` this, and `async for` over a blocking iterable, each step as a task here.

        Given a function, it calls that here with `args`, and iterates over the result. It runs at
        most `ahead` items early. Leaving the block closes a generator, on this stream. All of that
        is on one thread, which runs nothing else unless it is a pinned stream's.
        """
        ahead = at_least(0, "ahead", ahead)
        if is_iterable(iterable) and not args:
            return Iteration(self, self._steps(iterable, None), ahead, caller())
        is_plain = callable(iterable) and not (
            is_async(iterable) or inspect.isasyncgenfunction(iterable)
        )
        if not is_plain or isinstance(iterable, Launchable):
            raise DTypeError(
                f"iterate() takes a blocking iterable, or a plain function that returns one, not "
                f"{iterable!r}. Use `async for` directly on an async iterable."
            )
        if Arguments(self, args, {}).writes:
            raise DTypeError("An argument of iterate() can't be ms.writes(). Yield the new values.")
        return Iteration(self, self._steps(iterable, args), ahead, caller())

    @overload
    def map(
        self,
        work: Callable[[A], Async[T]],
        items: Items[A],
        *,
        ordered: bool = ...,
        ahead: int | None = ...,
    ) -> Results[T]: ...
    @overload
    def map(
        self,
        work: Callable[[A], T],
        items: Items[A],
        *,
        ordered: bool = ...,
        ahead: int | None = ...,
    ) -> Results[T]: ...
    @overload
    def map(
        self,
        work: Launchable | Deferred,
        items: Items[Any],
        *,
        ordered: bool = ...,
        ahead: int | None = ...,
    ) -> Results[Any]: ...
    def map(
        self, work: object, items: object, *, ordered: bool = True, ahead: int | None = None
    ) -> Results[Any]:
        """`async with` this, and `async for` over `work(item)`, for a plain or async iterable.

        The items are read at most `ahead` early: by default, twice as many as run at once. Unless
        `ordered`, results come as they are ready. Leaving the block cancels the rest.
        """
        ahead = 2 * self._at_once() if ahead is None else at_least(1, "ahead", ahead)
        return Mapping(self, work, items, ordered, ahead, caller())

    @overload
    def batched(
        self,
        function: Callable[[list[A]], Async[Answers[T]]],
        *,
        max_size: int,
        max_wait: float = ...,
        max_pending: int | None = ...,
    ) -> Batcher[A, T]: ...
    @overload
    def batched(
        self,
        function: Callable[[list[A]], Answers[T]],
        *,
        max_size: int,
        max_wait: float = ...,
        max_pending: int | None = ...,
    ) -> Batcher[A, T]: ...
    def batched(
        self,
        function: object,
        *,
        max_size: int,
        max_wait: float = 0.0,
        max_pending: int | None = None,
    ) -> Batcher[Any, Any]:
        """A batcher, for `await batcher(item)`. `function` takes a list, and returns as many.

        Items gather while the stream is full, and for up to `max_wait` seconds. With `max_pending`
        of them waiting, the next raises `QueueFullError`.
        """
        self._engine.check_open()
        if isinstance(function, Launchable) or not callable(function):
            raise DTypeError(
                f"batched() takes a plain or async function of a list, not {function!r}. "
                "Call a kernel or a graph from an async function."
            )
        most = math.inf if max_pending is None else at_least(1, "max_pending", max_pending)
        size, wait = at_least(1, "max_size", max_size), seconds("max_wait", max_wait)
        return Batcher(self, function, size, wait, most, caller())

    def upload(self, array: object, out: Buffer | None = None) -> Buffer:
        """Copy a snapshot of `array` to the device: later changes to `array` don't show."""
        buffer: Buffer = self.context.take(UploadRequest(self, array, out, caller())).out
        return buffer

    def download(self, buffer: Buffer) -> Task[HostArray]:
        """A task, in this stream's order, whose result is a NumPy copy of the buffer."""
        self.context.require(buffer, "download()")
        return self.put(Download(buffer, self.context.allocator), caller())

    def record(self) -> Event:
        """The point after all that the stream holds now."""
        if self.context.sink is not None:
            return self.context.sink.task()
        return Event(self._mark(caller()))

    def wait_event(self, event: Event) -> None:
        """Order this stream's later tasks after an event or a task, of any device."""
        if not isinstance(event, Event):
            raise DTypeError(
                f"wait_event() takes an event or a task, not {event!r}. "
                "For a stream, use wait_stream()."
            )
        if event.node is not None:
            self._wait_for(event.node, caller())
        elif self.context.sink is not None:  # The event is from inside the graph.
            self.context.sink.wait(self)

    def wait_stream(self, other: Stream) -> None:
        """Order this stream's later tasks after all that `other` holds now."""
        if not isinstance(other, Stream):
            raise DTypeError(
                f"wait_stream() takes a stream, not {other!r}. For an event, use wait_event()."
            )
        if self.context.sink is None:
            site = caller()
            self._wait_for(other._mark(site), site)
        else:
            self.context.sink.wait(self)

    async def synchronize(self) -> None:
        """Wait for the tasks submitted so far, and raise the first failure not yet retrieved."""
        self._engine.check_open()
        before = next_id()
        await self._drained()
        if (failure := first_failure(self._engine, before, self.lane.track)) is not None:
            try:
                raise failure.retrieve()
            finally:
                del failure  # The traceback holds this frame.

    async def throttle(self, n: int | None = None, *, nbytes: int | None = None) -> None:
        """Wait until fewer than `n` tasks are unfinished, and they touch fewer than `nbytes`."""
        self._engine.check_open()
        if n is None and nbytes is None:
            raise UsageError("throttle() needs a limit: a number of tasks, nbytes=, or both.")
        room = Room(
            math.inf if n is None else at_least(1, "n", n),
            math.inf if nbytes is None else at_least(1, "nbytes", nbytes),
        )
        if self._throttle is None:
            self._throttle = Throttle(self.lane)
        inside_task = current_body.get() is not None
        if inside_task and not room.exists_in(self.lane):
            for node in self._blockers(room):
                awaiting(node)  # Raises if that could never end.
        began = self._engine.await_begins()
        await self._throttle.wait(room, inside_task=inside_task)
        self._engine.await_ends(began)
        self._observe(room)

    def statistics(self) -> StreamStatistics:
        """A frozen snapshot. From any thread."""
        self._engine.check_process()
        self._engine.asked()
        return StreamStatistics(*self.lane.figures(), self._restarts())

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        self._engine.asked()
        return f"<{type(self).__name__} {self.name!r}, {self.lane.tasks} unfinished>"

    # A queue differs from a stream in the methods below.

    def _at_once(self) -> int:
        return 1

    def _restarts(self) -> int:
        return 0

    def _steps(self, source: Any, args: tuple[object, ...] | None) -> Steps:
        return ThreadSteps(self, source, args, self._pinned)

    def _mark(self, site: Site) -> Node:
        return self.enqueue(marker(Kind.RECORD), site)

    def _wait_for(self, node: Node, site: Site) -> None:
        self.enqueue(marker(Kind.WAIT), site, (node,))

    def _blockers(self, room: Room) -> Sequence[Node]:
        """Tasks that have to be over for there to be room."""
        node = room.blocker(self.lane)
        return () if node is None else (node,)

    def _observe(self, room: Room) -> None:
        see_backlog_below(self.lane, room.tasks, room.nbytes)

    async def _drained(self) -> None:
        lane, bridge = self.lane, self._engine.bridge
        before, last = next_id(), lane.last()
        if last is None:
            began = self._engine.await_begins()
            await bridge.checkpoint()
            bridge.drain()
            self._engine.await_ends(began)
        else:
            await until(last)
        see(lane, before)
