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
from millstream.memory.spec import Layout
from millstream.streams.checks.blocking import wait_on_worker
from millstream.streams.checks.happens_before import HappensBefore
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
        self, work: Work, lane: Lane, site: Site, after: Sequence[Node], outcome: Outcome | None
    ) -> Node:
        if self.sink is not None:
            self.engine.check_open()
            raise self.sink.refuse(work, site)
        return self.engine.submit(work, lane, site, after, outcome)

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
        context = self._context
        if context.sink is None:
            return context.engine.submit(work, self._lane, site, after, outcome)
        return context.submit(work, self._lane, site, after, outcome)

    def _preflight(self, work: Work, site: Site, after: Sequence[Node], tasks: int) -> None:
        """Raise now if it would be refused, as the last of this many tasks."""
        self._context.engine.preflight(work, self._lane, site, after, tasks)
