"""A device, as the rest of the library sees it."""

from collections.abc import Callable
from typing import Any

from millstream.base.errors import DTypeError
from millstream.base.sites import Site
from millstream.memory.allocator import Allocator
from millstream.memory.buffer import Buffer
from millstream.memory.core import Strand
from millstream.memory.layout import Layout
from millstream.memory.read_only import Mirror
from millstream.streams.checks.blocked_workers import wait_on_worker
from millstream.streams.core import BaseContext
from millstream.streams.dependents import Dependents
from millstream.streams.engine.engine import Engine
from millstream.streams.loop.threadsafe import Entrance
from millstream.streams.observers import HappensBefore
from millstream.streams.sink import Request
from millstream.streams.task import Task


class DeviceContext(BaseContext):
    """What a device is made of. It is the `Owner` of the device's buffers."""

    dependents: Dependents  # While a graph is being recorded, they are the recording's own.

    def __init__(self, device: object, engine: Engine, allocator: Allocator) -> None:
        self.device = device  # As programs know it.
        self.engine = engine
        self.allocator = allocator
        self.order: HappensBefore | None = None  # Set once an explicit device is open too.
        self.entrance = Entrance(engine.bridge, wait_on_worker)
        self.before_close: dict[Callable[[], object], None] = {}  # They submit what they hold back.
        self.dependents = Dependents(self)

    def __repr__(self) -> str:
        return repr(self.device)

    def require(self, buffer: object, call: str, write: bool = False) -> Buffer:
        """Raise unless it is a buffer that a task on this device may use."""
        if not isinstance(buffer, Buffer):
            raise DTypeError(f"{call} needs a Buffer, not a {type(buffer).__name__}.")
        buffer.check_use(self, write)
        return buffer

    def allocate(self, layout: Layout, strand: Strand | None, site: Site) -> Buffer:
        """A buffer whose first user is to write all of it on `strand`, unless that is None."""
        if self.sink is not None:
            return self.sink.allocate(self, layout, site)
        return Buffer.over(self.pool.allocate(layout, strand, site))

    def take(self, request: Request) -> Task:
        return request.submit() if self.sink is None else self.sink.take(request)

    def add_element(self, element: Buffer) -> None:
        if element.pending is not None:
            at_once = element.outline().ndim == 0
        else:  # The host may write memory that it has wrapped, with no word to the device.
            at_once = self.sink is None and not self.pool.owns(element.lease.block)
        if at_once:
            self.dependents.separate(element)
        else:
            self.dependents.add_element(element)

    def asked(self) -> None:
        self.engine.asked()

    def add_mirror(self, mirror: Mirror) -> None:
        self.dependents.add_mirror(mirror)

    def free(self, buffer: Buffer) -> None:
        self.check_thread()
        lease = buffer.lease
        if self.dependents.any:
            self.dependents.before_write(lambda each: each.lease is lease and not each.pending)
        buffer.lease.free()  # Which for an element is now its own.

    def copy_aside(self, buffer: Buffer, site: Site) -> Buffer:
        """A copy of a scalar, made by a task that is on no stream."""
        raise NotImplementedError

    def keep(self, value: object) -> Any:
        """From any thread: a kernel's arguments as they are now, to be passed later instead."""
        raise NotImplementedError
