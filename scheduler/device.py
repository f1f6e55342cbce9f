"""The device: a core, a pool and a plan cache over one back end."""

import itertools
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, cast
from weakref import WeakKeyDictionary

from numpy.typing import DTypeLike

from millstream.base.errors import DTypeError, UsageError
from millstream.base.options import at_least
from millstream.base.sites import Site, caller
from millstream.kernels import ops
from millstream.kernels.plans import PlanCache
from millstream.memory import parts
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.memory.history import User
from millstream.memory.spec import Layout, ShapeLike, as_dtype, as_shape, layout_of
from millstream.memory.wrapping import Wrapped
from millstream.scheduler import copies, statistics
from millstream.scheduler.backends import Backend
from millstream.scheduler.lifetime import Lifetime
from millstream.scheduler.statistics import Statistics
from millstream.streams import ambient, host
from millstream.streams.bridge import Bridge
from millstream.streams.core import Core
from millstream.streams.error_hook import ErrorHook
from millstream.streams.node import Lane, Node, next_id
from millstream.streams.queue import Queue
from millstream.streams.stream import Stream, current_stream
from millstream.streams.waiting import until
from millstream.streams.work import PoolWait
from millstream.tracing.records import Origin, Track


class Device:
    """Streams, memory and workers. Made by `ms.open_device()`, and bound to its loop's thread."""

    def __init__(self, backend: Backend, bridge: Bridge, rank: int | None) -> None:
        options = backend.options
        self.kind = options.kind
        self.ordering = options.ordering
        self.plans = PlanCache()
        self._allocator = backend.allocator
        self._kernel_kinds = backend.kernel_kinds
        self._backed_off: set[str] = set()
        self._graphs: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # Each one's recordings.
        self._core = core = Core(
            backend.executor,
            bridge,
            Origin(self.kind, rank),
            explicit=options.ordering == "explicit",
            debug=options.debug,
            max_tasks=options.max_tasks,
        )
        limit = options.memory_limit or backend.allocator.capacity() * 4 // 5
        self._pool = backend.pool(
            self, backend.allocator, limit, after=self._after, origin=core.origin, now=core.now
        )
        self._wrapped = Wrapped(self, backend.allocator, after=self._after)
        self._numbers = itertools.count(1)
        self._default_stream = self.stream("default")
        if options.on_error is not None:
            core.error_hook = ErrorHook(options.on_error, bridge)
        self._lifetime = Lifetime(self, core, options, self._release)

    @property
    def default_stream(self) -> Stream:
        return self._default_stream

    def stream(self, name: str | None = None, *, priority: int = 0) -> Stream:
        """A new stream. One with a lower priority number gets a worker first."""
        return Stream(self, self._track(name, "stream"), _priority(priority))

    def queue(self, name: str | None = None, *, concurrency: int, priority: int = 0) -> Queue:
        """Like a stream, but up to `concurrency` ready tasks run at once, in no order."""
        concurrency = at_least(1, "concurrency", concurrency)
        return Queue(self, self._track(name, "queue"), _priority(priority), concurrency)

    def empty(self, shape: ShapeLike, dtype: DTypeLike = "float64") -> Buffer:
        """A buffer whose values are arbitrary."""
        self._core.check_open()
        layout = layout_of(as_shape(shape), as_dtype(dtype))
        return self._allocate(layout, None, caller())

    def zeros(self, shape: ShapeLike, dtype: DTypeLike = "float64") -> Buffer:
        """A buffer zeroed by an atomic clean on the current stream."""
        self._core.check_open()
        stream, site = current_stream(self), caller()
        layout = layout_of(as_shape(shape), as_dtype(dtype))
        buffer = self._allocate(layout, stream._reuse_lane, site)
        stream._clean([buffer], site)
        return buffer

    def allocate_contiguous(
        self, specs: Iterable[tuple[ShapeLike, DTypeLike]]
    ) -> tuple[Buffer, list[Buffer]]:
        """One flat buffer, and adjacent views of it with these shapes and dtypes."""
        self._core.check_open()
        site = caller()
        return parts.allocate_contiguous(specs, lambda layout: self._allocate(layout, None, site))

    def free_parts(self, whole: Buffer, keep: Iterable[Buffer] = ()) -> list[Buffer]:
        """Free `whole` but for the views in `keep`, which live on in place, and are returned."""
        self._core.check_open()
        if isinstance(keep, Buffer):  # It would be taken for its rows.
            raise DTypeError("keep= takes a list of views, as in keep=[part].")
        kept = list(keep)
        for buffer in (whole, *kept):
            self._default_stream._require(buffer, "free_parts()")
        return parts.free_parts(self._pool, whole, kept)

    def wrap(self, array: object) -> Buffer:
        """A buffer over the memory of a NumPy array or DLPack object, with no copy.

        The memory is the device's until the buffer is freed and its tasks have ended. Until then,
        touch it only inside `buffer.borrow()`.
        """
        self._core.check_open()
        return self._wrapped.wrap(array, caller())

    def trim(self) -> None:
        """Return cached memory to the system."""
        self._core.check_thread()
        self._pool.trim()

    async def synchronize(self) -> None:
        """Wait for the tasks submitted so far, and raise the first failure not yet retrieved."""
        core = self._core
        core.check_open()
        before = next_id()
        lasts = [last for lane in list(core.busy) if (last := lane.last()) is not None]
        for last in sorted(lasts, key=lambda node: -node.id):
            if not last.done:
                await until(last)
        await core.bridge.checkpoint()
        core.bridge.drain()
        core.horizon.advance(before)
        core.owner(ambient.current().scope).raise_first(before, None, core.origin)

    def statistics(self) -> Statistics:
        """A frozen snapshot. From any thread."""
        return statistics.take(self._core, self._pool, self.plans)

    def describe(self) -> str:
        """What each stream with unfinished tasks is doing or waiting for."""
        return statistics.describe(self._core)

    async def aclose(self) -> None:
        """Wait for all tasks, raise the failures that nobody retrieved, and stop the workers."""
        await self._close(None)

    def __repr__(self) -> str:
        rank = self._core.origin.rank
        state = "" if self._core.thread is not None else ", closed"
        return f"<Device {self.kind!r}{'' if rank is None else f' of rank {rank}'}{state}>"

    def _allocate(self, layout: Layout, lane: Lane | None, site: Site) -> Buffer:
        if self._core.recorder is not None:
            return self._core.recorder.allocate(self, layout, site)
        return Buffer._over(self._pool.allocate(layout, lane, site))

    def _track(self, name: str | None, noun: str) -> Track:
        self._core.check_open()
        if name is None:
            name = f"{noun}{next(self._numbers)}"
        elif not isinstance(name, str):
            raise DTypeError(f"A {noun}'s name must be a string, not {name!r}.")
        return Track(self._core.origin, name, concurrent=noun == "queue")

    def _after(self, users: Sequence[User], site: Site, action: Callable[[], None] | None) -> User:
        core = self._core
        return core.submit(PoolWait(action), core.lone_lane(), site, cast("list[Node]", users))

    async def _close(self, error: BaseException | None) -> None:
        await self._lifetime.close(error)

    def _release(self) -> None:
        self._graphs.clear()
        self.plans._close()
        self._pool.trim()

    # What a buffer asks of its device.

    _ops: object = ops

    def _check_thread(self) -> None:
        self._core.check_thread()

    def _read(self, buffer: Buffer) -> Coroutine[Any, Any, HostArray]:
        return host.read(self, buffer, caller())

    def _lend(self, buffer: Buffer, write: bool) -> AbstractAsyncContextManager[HostArray]:
        return host.Borrowing(self, buffer, write, caller())

    def _copy(self, buffer: Buffer, device: Any, out: Buffer | None) -> Buffer:
        if not isinstance(device, Device):
            raise DTypeError(f"to() takes a device from ms.open_device(), not {device!r}.")
        return copies.copy_to(buffer, device, out, caller())


def _priority(priority: object) -> int:
    if not isinstance(priority, int):
        raise UsageError(f"priority must be an int, lower being more urgent, not {priority!r}.")
    return priority
