"""Uploading what a function returns, whose shape is learnt only when it has run."""

from millstream.base.sites import Site
from millstream.memory.allocator import Allocator
from millstream.memory.buffer import Buffer
from millstream.memory.core import DynamicOutput
from millstream.memory.layout import layout_like
from millstream.memory.outline import Outline
from millstream.streams.copies.transfers import snapshot
from millstream.streams.core import BaseStream
from millstream.streams.engine.core import Node, Outcome
from millstream.streams.engine.work import Kind, Placement, Work
from millstream.streams.task import Task
from millstream.tracing.record.records import Label

_UNKNOWN = Outline(contiguous=False)
_UPLOAD = Label("upload", "copy")


class _Arrival(Work):
    def __init__(self, source: Outcome, output: DynamicOutput, allocator: Allocator) -> None:
        super().__init__(_UPLOAD, Kind.COPY, Placement.WORKER, (), (output.lease.storage,))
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
        self._output = DynamicOutput(stream.context, outline)
        self.out = Buffer.of_output(self._output)

    def submit(self) -> Task:
        work = _Arrival(self.source, self._output, self._stream.context.allocator)
        self._stream.enqueue(work, self._site, (), self.outcome)
        return Task.giving(self.outcome, self.out)
