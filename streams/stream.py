"""Streams: queues whose tasks run one at a time, in order."""

import concurrent.futures
import math
from collections.abc import Coroutine, Sequence
from typing import Any, Protocol, Self

from millstream.base.errors import DTypeError, UsageError
from millstream.base.options import at_least
from millstream.base.sites import Site, caller
from millstream.memory.allocator import Allocator
from millstream.memory.buffer import Buffer
from millstream.memory.pool import Pool
from millstream.memory.spec import layout_of
from millstream.streams import ambient, deadlock, threadsafe
from millstream.streams.arguments import Arguments
from millstream.streams.bridge import uninterrupted
from millstream.streams.core import Core
from millstream.streams.functions import function_work
from millstream.streams.node import Lane, Node, next_id
from millstream.streams.precedence import see
from millstream.streams.task import Event, Task
from millstream.streams.throttle import Room, Throttle
from millstream.streams.transfers import Clean, Download, Upload, check_fits, snapshot
from millstream.streams.waiting import until
from millstream.streams.work import RECORD, WAIT, Marker, Work
from millstream.tracing.records import Track


class Host(Protocol):
    """What a stream asks of its device."""

    _core: Core
    _pool: Pool
    _allocator: Allocator


class Launchable:
    """Work that lowers itself to tasks, as a kernel does."""

    def _launch(
        self, stream: "Stream", args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        raise NotImplementedError


def current_stream(device: Any = None) -> "Stream":
    """The ambient stream if it is on `device`, else that device's default stream."""
    stream = ambient.current().stream
    if stream is None or (device is not None and stream._device is not device):
        stream = (device or ambient.device())._default_stream
    assert stream is not None
    return stream


class Stream:
    """A queue of tasks that run one at a time, in order. Made by `device.stream()`.

    `with stream:` makes it the ambient stream of the current async task.
    """

    def __init__(self, device: Host, track: Track, priority: int) -> None:
        self._device: Any = device
        self._core = device._core
        self._lane = Lane(self._core, track, priority)
        # The lane that its next task will be on, if that is known: the pool reuses memory by it.
        self._reuse_lane: Lane | None = self._lane
        self._throttle: Throttle | None = None

    @property
    def device(self) -> Any:
        """The `ms.Device` that it belongs to."""
        return self._device

    @property
    def name(self) -> str:
        return self._lane.track.name

    @property
    def priority(self) -> int:
        return self._lane.priority

    def __enter__(self) -> Self:
        self._core.check_open()
        ambient.enter_stream(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        ambient.leave_stream()

    def submit(self, work: Any, /, *args: Any, **kwargs: Any) -> Task:
        """Queue a kernel, a plain or async function, or `ms.deferred(start)`. Never blocks."""
        return self._submit(work, args, kwargs, caller())

    def run(self, work: Any, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        """Await this to submit the work and get its result. Cancelling that cancels the task."""
        # The line is taken now: inside `gather`, say, the coroutine's own caller is the event loop.
        return self._run(work, args, kwargs, caller())

    async def _run(
        self, work: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Any:
        self._core.check_open()
        if (check := self._core.bridge.raise_if_cancelled()) is not None:
            await check
        task = self._submit(work, args, kwargs, site)
        try:
            return await task
        except BaseException:
            task.cancel()
            raise

    def submit_threadsafe(
        self, work: Any, /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[Any]:
        """`submit`, from any thread. The future gets the task's outcome, and can cancel it."""
        site = caller()
        return threadsafe.submit(self._core, lambda: self._submit(work, args, kwargs, site))

    def upload(self, array: Any, out: Buffer | None = None) -> Buffer:
        """Copy a snapshot of `array` to the device: later changes to `array` don't show."""
        buffer: Buffer = self._upload(array, out, caller()).out
        return buffer

    def download(self, buffer: Buffer) -> Task:
        """A task, in this stream's order, whose result is a NumPy copy of the buffer."""
        self._require(buffer, "download()")
        return self._put(Download(buffer, self._device._allocator), caller())

    def record(self) -> Event:
        """The point after all that the stream holds now."""
        if self._core.recorder is not None:
            return self._core.recorder.task()
        return Event(self._mark(caller()))

    def wait_event(self, event: Event) -> None:
        """Order this stream's later tasks after an event or a task, of any device."""
        if not isinstance(event, Event):
            raise DTypeError(
                f"wait_event() takes an event or a task, not {event!r}. "
                "For a stream, use wait_stream()."
            )
        if event._node is not None:  # One from inside a graph has none, and orders nothing.
            self._wait_for(event._node, caller())

    def wait_stream(self, other: "Stream") -> None:
        """Order this stream's later tasks after all that `other` holds now."""
        if not isinstance(other, Stream):
            raise DTypeError(
                f"wait_stream() takes a stream, not {other!r}. For an event, use wait_event()."
            )
        if self._core.recorder is None:  # A replay is ordered by its data.
            site = caller()
            self._wait_for(other._mark(site), site)

    async def synchronize(self) -> None:
        """Wait for the tasks submitted so far, and raise the first failure not yet retrieved."""
        core = self._core
        core.check_open()
        before = next_id()
        await self._drained()
        core.owner(ambient.current().scope).raise_first(before, self._lane.track, core.origin)

    async def throttle(self, n: int | None = None, *, nbytes: int | None = None) -> None:
        """Wait until fewer than `n` tasks are unfinished, and they touch fewer than `nbytes`."""
        self._core.check_open()
        if n is None and nbytes is None:
            raise UsageError("throttle() needs a limit: a number of tasks, nbytes=, or both.")
        room = Room(
            math.inf if n is None else at_least(1, "n", n),
            math.inf if nbytes is None else at_least(1, "nbytes", nbytes),
        )
        if self._throttle is None:
            self._throttle = Throttle(self._lane.backlog, self._core.bridge)
        waiter, in_order = ambient.current().running, not self._lane.track.concurrent
        if waiter is not None and not room.exists_in(self._lane.backlog):
            for node in room.blockers(self._unfinished(), in_order=in_order):
                deadlock.begin_wait(waiter, node)
                deadlock.end_wait(waiter, node)
        await self._throttle.wait(room, inside_task=waiter is not None)
        if self._core.races is not None:
            for node in room.blockers(self._unobserved(), in_order=in_order):
                see(node.lane, node.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, {self._lane.backlog.tasks} unfinished>"

    def _require(self, buffer: object, call: str, *, write: bool = False) -> None:
        if not isinstance(buffer, Buffer):
            raise DTypeError(f"{call} needs a Buffer, not a {type(buffer).__name__}.")
        buffer._check(self._device, write=write)

    @uninterrupted
    def _submit(self, work: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site) -> Task:
        if isinstance(work, Launchable):
            return work._launch(self, args, kwargs, site)
        self._core.check_open()
        lowered = function_work(
            work, Arguments(self._device, args, kwargs, self._device._allocator)
        )
        return Task(lowered.submit(self, site), lowered)

    @uninterrupted
    def _upload(self, array: Any, out: Buffer | None, site: Site) -> Task:
        self._core.check_open()
        values = snapshot(array)
        if out is None:
            layout = layout_of(values.shape, values.dtype)
            out = self._device._allocate(layout, self._reuse_lane, site)
        else:
            self._require(out, "out=", write=True)
            if out._layout is not None:
                check_fits(values, out._layout)
        if self._core.recorder is not None:
            return self._core.recorder.upload(self, values, out, site)
        return self._put(Upload(values, out, self._device._allocator), site, out=out)

    def _clean(self, buffers: Sequence[Buffer], site: Site, after: Sequence[Node] = ()) -> Task:
        """Zero buffers in one task."""
        for buffer in buffers:
            self._require(buffer, "atomic_clean()", write=True)
        out = buffers[0] if len(buffers) == 1 else tuple(buffers)
        if self._core.recorder is not None:
            return self._core.recorder.clean(self, buffers, out, site)
        return self._put(Clean(buffers, self._device._allocator), site, after, out)

    def _put(self, work: Work, site: Site, after: Sequence[Node] = (), out: Any = None) -> Task:
        return Task(self._enqueue(work, site, after), work, out)

    # A queue differs from a stream in the methods below.

    def _enqueue(self, work: Work, site: Site, after: Sequence[Node] = ()) -> Node:
        return self._core.submit(work, self._lane, site, after)

    def _preflight(self, work: Work, site: Site, after: Sequence[Node]) -> None:
        self._core.preflight(work, self._lane, site, after)

    def _mark(self, site: Site) -> Node:
        return self._enqueue(Marker(RECORD), site)

    def _wait_for(self, node: Node, site: Site) -> None:
        self._enqueue(Marker(WAIT), site, (node,))

    def _unfinished(self) -> Sequence[Node]:
        return self._lane.unfinished()

    def _unobserved(self) -> Sequence[Node]:
        return self._lane.unobserved or ()

    async def _drained(self) -> None:
        lane, core = self._lane, self._core
        before, last = next_id(), lane.last()
        if last is None:
            await core.bridge.checkpoint()
            core.bridge.drain()
        else:
            await until(last)
        see(lane, before)
