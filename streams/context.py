"""A device and its streams, as the rest of the library sees them."""

from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Any, TypeAlias

from millstream.base import native
from millstream.base.errors import DTypeError
from millstream.base.sites import Site
from millstream.memory.allocator import Allocator, HostArray
from millstream.memory.buffer import Buffer
from millstream.memory.pool import Pool
from millstream.memory.read_only import Mirror
from millstream.memory.spec import Layout
from millstream.streams.checks.blocking import wait_on_worker
from millstream.streams.checks.happens_before import HappensBefore
from millstream.streams.dependents import Dependents
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.node import Lane, Node, Outcome
from millstream.streams.engine.work import Work
from millstream.streams.loop.threadsafe import Entrance
from millstream.streams.sink import Request, Sink
from millstream.streams.task import Task

Entered: TypeAlias = "tuple[BaseStream, Entered] | None"
"""The stream of the innermost `with stream:`, and those around it."""

entered: ContextVar[Entered] = ContextVar("millstream stream", default=None)


class DeviceContext:
    """What a device is made of. It owns the device's buffers, in the sense of `elements.Owner`."""

    # The device sets these as it opens.
    pool: Pool
    default_stream: "BaseStream"

    def __init__(self, device: object, engine: Engine, allocator: Allocator, ops: object) -> None:
        self.device = device  # As programs know it.
        self.engine = engine
        self.allocator = allocator
        self.ops = ops
        self.order: HappensBefore | None = None  # Set once an explicit device is open too.
        self.entrance = Entrance(engine.bridge, wait_on_worker)
        self.before_close: dict[Callable[[], object], None] = {}  # They submit what they hold back.
        self.sink: Sink | None = None  # Set while a graph is being recorded.
        self.dependents = Dependents(self)  # Meanwhile, the recording's own.

    def __repr__(self) -> str:
        return repr(self.device)

    def check_thread(self) -> None:
        self.engine.check_thread()

    def current_stream(self) -> "BaseStream":
        """The ambient stream if it is on this device, else the default stream."""
        innermost = native.value_of(entered)
        if innermost is not None:
            stream: BaseStream = innermost[0]
            if stream._context is self:
                return stream
        return self.default_stream

    def require(self, buffer: object, call: str, write: bool = False) -> Buffer:
        """Raise unless it is a buffer that a task on this device may use."""
        if not isinstance(buffer, Buffer):
            raise DTypeError(f"{call} needs a Buffer, not a {type(buffer).__name__}.")
        buffer._check(self, write)
        return buffer

    def allocate(self, layout: Layout, lane: Lane | None, site: Site) -> Buffer:
        """A buffer whose first user is to be a write of all of it on `lane`, if that isn't None."""
        if self.sink is not None:
            return self.sink.allocate(self, layout, site)
        return Buffer._over(self.pool.allocate(layout, lane, site))

    def take(self, request: Request) -> Task:
        return request.submit() if self.sink is None else self.sink.take(request)

    def submit(
        self,
        work: Work,
        lane: Lane,
        site: Site,
        after: Sequence[Node],
        outcome: Outcome | None,
        stream: "BaseStream | None" = None,
    ) -> Node:
        if self.sink is not None:
            self.engine.check_open()
            raise self.sink.refuse(work, site)
        if not (self.dependents.any and work.writes):
            return self.engine.submit(work, lane, site, after, outcome)
        self.engine.check_open()
        writes = work.writes
        self.dependents.before(work)
        node = self.engine.submit(work, lane, site, after, outcome)
        self.dependents.after(writes, stream)
        return node

    def add_element(self, element: Any) -> None:
        block = element._lease.block
        if element._pending is not None:
            at_once = element._outline().ndim == 0
        else:  # The host may write memory that it has wrapped, with no word to the device.
            at_once = self.sink is None and not self.pool.owns(block)
        if at_once:
            self.dependents.separate(element)
        else:
            self.dependents.add_element(element)

    def add_mirror(self, mirror: Mirror) -> None:
        self.dependents.add_mirror(mirror)

    def free(self, buffer: Any) -> None:
        self.check_thread()
        lease = buffer._lease
        if self.dependents.any:
            self.dependents.before_write(lambda each: each._lease is lease and not each._pending)
        buffer._lease.free()  # Which for an element is now its own.

    def copy_aside(self, buffer: Buffer, site: Site) -> Buffer:
        """A copy of a scalar, made by a task that is on no stream."""
        raise NotImplementedError

    def keep(self, value: Any) -> Any:
        """From any thread: a kernel's arguments as they are now, to be passed later instead."""
        raise NotImplementedError

    def read(self, buffer: Any) -> Coroutine[Any, Any, HostArray]:
        raise NotImplementedError

    def lend(self, buffer: Any, write: bool, native: bool) -> AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    def copy(self, buffer: Any, device: object, out: Any) -> Any:
        raise NotImplementedError


class BaseStream:
    """Puts work on a lane. A queue, and a branch of a replay, each do so in a way of their own."""

    def __init__(self, context: DeviceContext, lane: Lane) -> None:
        self._context = context
        self._lane = lane
        # The lane that its next task will be on, if that is known: the pool reuses memory by it.
        self._reuse_lane: Lane | None = lane
        # What makes the work for a plain function and its `Arguments`, unless that runs here.
        self._remote: Callable[[Any, Any], Work] | None = None

    def _put(self, work: Work, site: Site, out: Any = None, after: Sequence[Node] = ()) -> Task:
        outcome = Outcome()
        return Task(self._enqueue(work, site, after, outcome), outcome, out)

    def _enqueue(
        self, work: Work, site: Site, after: Sequence[Node], outcome: Outcome | None
    ) -> Node:
        return self._context.submit(work, self._lane, site, after, outcome, self)

    def _preflight(self, work: Work, site: Site, after: Sequence[Node], tasks: int) -> None:
        """Raise now if it would be refused, as the last of this many tasks."""
        self._context.engine.preflight(work, self._lane, site, after, tasks)
