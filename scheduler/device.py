"""The device: an engine, a pool and a plan cache over one back end."""

import itertools
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, cast

from numpy.typing import DTypeLike

from millstream.base.errors import DTypeError, UsageError
from millstream.base.options import at_least, seconds
from millstream.base.sites import Site, caller
from millstream.kernels.plans.context import KernelContext
from millstream.memory import parts
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.memory.core import User
from millstream.memory.layout import layout_of
from millstream.memory.spec import ShapeLike, as_dtype, as_shape
from millstream.scheduler import statistics
from millstream.scheduler.backends.kinds import Backend
from millstream.scheduler.lifetime import Lifetime
from millstream.scheduler.statistics import Statistics
from millstream.streams import ambient
from millstream.streams.checks.races import RaceChecker
from millstream.streams.copies import host
from millstream.streams.copies.transfers import CleanRequest, CopyAsideRequest, PoolWait
from millstream.streams.engine.core import Node, next_id
from millstream.streams.engine.engine import Engine
from millstream.streams.error_hook import ErrorHook
from millstream.streams.loop.bridge import Bridge
from millstream.streams.observers import HappensBefore
from millstream.streams.queue import Queue
from millstream.streams.remote.options import Where, checked_executor
from millstream.streams.scope import RootScope, first_failure
from millstream.streams.stream import Stream
from millstream.streams.wait import until
from millstream.tracing.record.records import Origin, Track

if TYPE_CHECKING:
    from millstream.kernels.plans.cache import PlanCache


class _Context(KernelContext):
    """Adds what a buffer asks of its device."""

    def load_ops(self) -> object:
        from millstream.kernels import ops

        return ops

    def keep(self, value: object) -> Any:
        from millstream.kernels import values

        return values.keep(value)

    def read(self, buffer: Buffer) -> Coroutine[Any, Any, HostArray]:
        return host.read(self, buffer, caller())

    def lend(self, buffer: Buffer, write: bool, native: bool) -> AbstractAsyncContextManager[Any]:
        return host.Borrowing(self, buffer, write, native, caller())

    def copy(self, buffer: Buffer, device: object, out: Buffer | None) -> Buffer:
        if not isinstance(device, Device):
            raise DTypeError(f"to() takes a device from ms.open_device(), not {device!r}.")
        from millstream.scheduler import copies

        copy = copies.copy_to(buffer, self, device.context, out, caller())
        return buffer.as_scalar_if_so(copy, out)

    def copy_aside(self, buffer: Buffer, site: Site) -> Buffer:
        self.engine.check_open()
        if buffer.layout is None:
            return cast(Buffer, self.ops.copy(buffer))
        copy: Buffer = self.take(CopyAsideRequest(self.current_stream(), buffer, site)).out
        return copy

    def after(self, users: Sequence[User], site: Site, action: Callable[[], None] | None) -> User:
        """For the pool: a marker that ends after these users, once it has run the action."""
        work = PoolWait(action, self.engine.executor.asynchronous)
        return self.submit(work, self.engine.host_lane, site, cast("list[Node]", users), None)

    def watch_order(self, explicit: bool) -> None:
        """A checked task may be ordered through any device of its thread, so all note waits."""
        contexts = [*ambient.neighbours(), self]
        if explicit or any(each.order is not None and each.order.checked for each in contexts):
            for each in contexts:
                if each.order is None:
                    each.order = RaceChecker() if explicit and each is self else HappensBefore()
                    each.engine.attach(each.order)


class Device:
    """Streams, memory and workers. Made by `ms.open_device()`, and bound to its loop's thread."""

    def __init__(self, backend: Backend, bridge: Bridge, rank: int | None) -> None:
        options, allocator, origin = (
            backend.options,
            backend.allocator,
            Origin(backend.options.kind, rank),
        )
        self.kind = options.kind
        self.ordering = options.ordering
        hook = None if options.on_error is None else ErrorHook(options.on_error, bridge)
        self.root = RootScope(lambda: engine.unfinished(), hook)
        engine = self.engine = Engine(
            backend.executor,
            bridge,
            origin,
            self.root,
            debug=options.debug,
            max_tasks=options.max_tasks,
        )
        context = self.context = _Context(self, engine, allocator, backend.kernel_kinds)
        limit = options.memory_limit or allocator.capacity() * 4 // 5
        context.pool = backend.pool(
            context, allocator, limit, after=context.after, origin=origin, now=engine.now
        )
        context.reusable = context.pool.returns if context.pool.reuses else None
        context.watch_order(options.ordering == "explicit")
        self._numbers = itertools.count(1)
        context.default_stream = self._default_stream = self.stream("default")
        self.lifetime = Lifetime(context, self.root, options)

    @property
    def default_stream(self) -> Stream:
        return self._default_stream

    @property
    def plans(self) -> "PlanCache":
        return self.context.plans

    def stream(self, name: str | None = None, *, priority: int = 0, pinned: bool = False) -> Stream:
        """A new stream. One with a lower priority number gets a worker first.

        If it is `pinned`, all its functions run on one thread of its own.
        """
        return Stream(self.context, self._track(name, "stream"), _priority(priority), pinned)

    def queue(
        self,
        name: str | None = None,
        *,
        concurrency: int,
        priority: int = 0,
        executor: Where = None,
        max_pending: int | None = None,
    ) -> Queue:
        """Like a stream, but up to `concurrency` ready tasks run at once, in no order.

        Its plain functions run on the device's workers, or else on `executor`: "process" or
        `ms.Processes(...)` for worker processes that it owns, or a `concurrent.futures.Executor`,
        which stays yours. With `max_pending` tasks waiting to start, a submit raises
        `QueueFullError`.
        """
        concurrency = at_least(1, "concurrency", concurrency)
        if max_pending is not None:
            max_pending = at_least(1, "max_pending", max_pending)
        track, where = self._track(name, "queue"), checked_executor(executor)
        return Queue(self.context, track, _priority(priority), concurrency, where, max_pending)

    def empty(self, shape: ShapeLike, dtype: DTypeLike = "float64") -> Buffer:
        """A buffer whose values are arbitrary."""
        self.engine.check_open()
        layout = layout_of(as_shape(shape), as_dtype(dtype))
        return self.context.allocate(layout, None, caller())

    def zeros(self, shape: ShapeLike, dtype: DTypeLike = "float64") -> Buffer:
        """A buffer zeroed by an atomic clean on the current stream."""
        self.engine.check_open()
        stream, site = self.context.current_stream(), caller()
        layout = layout_of(as_shape(shape), as_dtype(dtype))
        buffer = self.context.allocate(layout, stream.reuse_strand, site)
        self.context.take(CleanRequest(stream, [buffer], site))
        return buffer

    def allocate_contiguous(
        self, specs: Iterable[tuple[ShapeLike, DTypeLike]]
    ) -> tuple[Buffer, list[Buffer]]:
        """One flat buffer, and adjacent views of it with these shapes and dtypes."""
        self.engine.check_open()
        site = caller()
        return parts.allocate_contiguous(
            specs, lambda layout: self.context.allocate(layout, None, site)
        )

    def free_parts(self, whole: Buffer, keep: Iterable[Buffer] = ()) -> list[Buffer]:
        """Free `whole` but for the views in `keep`, which live on in place, and are returned."""
        self.engine.check_open()
        if isinstance(keep, Buffer):  # It would be taken for its rows.
            raise DTypeError("keep= takes a list of views, as in keep=[part].")
        kept = list(keep)
        for buffer in (whole, *kept):
            self.context.require(buffer, "free_parts()")
        self.context.dependents.separate_all()
        return parts.free_parts(self.context.pool, whole, kept)

    def wrap(self, array: object) -> Buffer:
        """A buffer over the memory of a NumPy array or DLPack object, with no copy.

        The memory is the device's until the buffer is freed and its tasks have ended. Until then,
        touch it only inside `buffer.borrow()`.
        """
        self.engine.check_open()
        from millstream.memory.wrap import wrap

        buffer = wrap(self.context, self.context.after, array, caller())
        for witness in self.engine.witnesses:
            witness.wrapped(buffer.region.allocation(), buffer.array)
        return buffer

    def trim(self) -> None:
        """Return cached memory to the system."""
        self.engine.check_thread()
        self.engine.asked()
        self.context.pool.trim()

    async def synchronize(self) -> None:
        """Wait for the tasks submitted so far, and raise the first failure not yet retrieved."""
        engine = self.engine
        engine.check_open()
        before = next_id()
        for last in engine.frontier() or ():
            await until(last)
        began = engine.await_begins()
        await engine.bridge.checkpoint()
        engine.bridge.drain()
        engine.await_ends(began)
        engine.synchronized(before)
        if (failure := first_failure(engine, before, None)) is not None:
            try:
                raise failure.retrieve()
            finally:
                del failure  # The traceback holds this frame.

    def statistics(self) -> Statistics:
        """A frozen snapshot. From any thread."""
        self.engine.asked()
        return statistics.take(self.context)

    def describe(self) -> str:
        """What each stream with unfinished tasks is doing or waiting for."""
        self.engine.asked()
        return statistics.describe(self.engine)

    async def aclose(self, timeout: float | None = None) -> None:
        """Wait for all tasks, raise the failures that nobody retrieved, and stop the workers.

        After `timeout` seconds it cancels the rest, which kills worker processes, and raises
        `TimeoutError` with the functions that still run.
        """
        await self.lifetime.close(None, None if timeout is None else seconds("timeout", timeout))

    def __repr__(self) -> str:
        rank = self.engine.origin.rank
        state = "" if self.engine.is_open else ", closed"
        return f"<Device {self.kind!r}{'' if rank is None else f' of rank {rank}'}{state}>"

    def _track(self, name: str | None, noun: str) -> Track:
        self.engine.check_open()
        if name is None:
            name = f"{noun}{next(self._numbers)}"
        elif not isinstance(name, str):
            raise DTypeError(f"A {noun}'s name must be a string, not {name!r}.")
        return Track(self.engine.origin, name, concurrent=noun == "queue")


def _priority(priority: object) -> int:
    if not isinstance(priority, int):
        raise UsageError(f"priority must be an int, lower being more urgent, not {priority!r}.")
    return priority
