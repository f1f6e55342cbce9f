"""Outputs whose shape is learnt only when their task runs."""

from millstream.base.sites import Site
from millstream.memory.allocator import Allocator, Array
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout, layout_like
from millstream.memory.pending import DynamicShape, Outline, Pending
from millstream.memory.pool.pool import Pool
from millstream.streams.copies.transfers import snapshot
from millstream.streams.core import BaseStream
from millstream.streams.engine.core import Node, Outcome
from millstream.streams.engine.work import Kind, Placement, Work
from millstream.streams.task import Task
from millstream.tracing.record.records import Label

_UNKNOWN = Outline(contiguous=False)


class DynamicOutput:
    """The producer's side of a buffer of unknown shape: `allocate`, write, then `publish`."""

    def __init__(self, pool: Pool, outline: Outline = _UNKNOWN) -> None:
        self._pool = pool
        self.lease = pool.lease_unsized()
        self._shape = DynamicShape(pool.allocator)
        self.pending = Pending(self._shape, outline)
        self.region = self.lease.storage

    def buffer(self) -> Buffer:
        """The consumers' side."""
        return Buffer.awaiting(self.lease, self.pending)

    def allocate(self, layout: Layout, site: Site) -> Array:
        """From the running task. Raises OutOfMemoryError."""
        self._layout = layout
        self._segment, self._base, array = self._pool.fill(self.lease, layout, site)
        return array

    def publish(self, smaller: Layout | None = None) -> None:
        """Make the shape known: the one allocated, or a smaller one of its leading elements."""
        if smaller is not None:
            self._pool.shrink(self.lease, smaller)
        self._shape.publish(self._segment, self._base, smaller or self._layout)


_UPLOAD = Label("upload", "copy")


class _Arrival(Work):
    def __init__(self, source: Outcome, output: DynamicOutput, allocator: Allocator) -> None:
        super().__init__(_UPLOAD, Kind.COPY, Placement.WORKER, (), (output.region,))
        self.inputs = (source,)
        self._output = output
        self._allocator = allocator

    def run(self, node: Node) -> None:
        values = snapshot(self.inputs[0].value)
        target = self._output.allocate(layout_like(values), node.site)
        self._allocator.from_host(target, values)
        self._output.publish()

    def release(self) -> None:
        vars(self).pop("_output", None)


class ResultUpload:
    """A request to upload what a function returns, once it has."""

    def __init__(
        self, stream: BaseStream, source: Outcome, site: Site, outline: Outline = _UNKNOWN
    ) -> None:
        self.source = source
        self.outcome = Outcome()
        self._stream = stream
        self._site = site
        self._output = DynamicOutput(stream.context.pool, outline)
        self.out = self._output.buffer()

    def submit(self) -> Task:
        work = _Arrival(self.source, self._output, self._stream.context.allocator)
        self._stream.enqueue(work, self._site, (), self.outcome)
        return Task.giving(self.outcome, self.out)
