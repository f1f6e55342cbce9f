"""Outputs whose shape is learnt only when their task runs."""

from typing import Any

from millstream.base.sites import Site
from millstream.memory.allocator import Array
from millstream.memory.buffer import Buffer
from millstream.memory.pending import DynamicShape
from millstream.memory.pool import Pool
from millstream.memory.spec import DType, Layout, layout_of
from millstream.streams.node import Node
from millstream.streams.stream import Stream
from millstream.streams.task import Task
from millstream.streams.transfers import snapshot
from millstream.streams.work import Work
from millstream.tracing.records import Label


class DynamicOutput:
    """The producer's side of a buffer of unknown shape: `allocate`, write, then `publish`."""

    def __init__(self, pool: Pool, dtype: DType | None = None) -> None:
        self._pool = pool
        self._lease = pool.lease_unsized()
        self._shape = DynamicShape(pool.allocator, dtype)
        self.region = self._lease.storage

    def buffer(self) -> Buffer:
        """The consumers' side."""
        return Buffer._awaiting(self._lease, self._shape)

    def allocate(self, layout: Layout, site: Site) -> Array:
        """From the running task. Raises OutOfMemoryError."""
        self._layout = layout
        self._segment, self._base, array = self._pool.fill(self._lease, layout, site)
        return array

    def publish(self, smaller: Layout | None = None) -> None:
        """Make the shape known: the one allocated, or a smaller one of its leading elements."""
        if smaller is not None:
            self._pool.shrink(self._lease, smaller)
        self._shape.publish(self._segment, self._base, smaller or self._layout)


class _ResultUpload(Work):
    label = Label("upload", "copy")

    def __init__(self, source: Work, output: DynamicOutput, device: Any) -> None:
        self.inputs = (source,)
        self.writes = (output.region,)
        self._output = output
        self._allocator = device._allocator

    def run(self, node: Node) -> None:
        values = snapshot(self.inputs[0].result)
        target = self._output.allocate(layout_of(values.shape, values.dtype), node.site)
        self._allocator.from_host(target, values)
        self._output.publish()

    def release(self) -> None:
        self.inputs = self.writes = ()
        del self._output


def upload_result(stream: Stream, task: Task, site: Site) -> Task:
    """Upload what a function returns, once it has."""
    output = DynamicOutput(stream._device._pool)
    work = _ResultUpload(task._work, output, stream._device)
    return stream._put(work, site, (task._node,), output.buffer())
