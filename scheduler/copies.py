"""Copies between devices: a task on the source, and one that waits for it on the target."""

from collections.abc import Callable
from typing import Any, Protocol, cast, runtime_checkable

from millstream.base.sites import Site
from millstream.kernels import ops
from millstream.memory.allocator import Allocator, Array
from millstream.memory.buffer import Buffer
from millstream.memory.core import DynamicOutput
from millstream.memory.layout import Layout, layout_like
from millstream.streams.context import DeviceContext
from millstream.streams.copies import host
from millstream.streams.copies.results import ResultUpload
from millstream.streams.copies.transfers import Download, Transfer, Upload, check_fits
from millstream.streams.core import BaseStream
from millstream.streams.engine.core import Node, Outcome
from millstream.streams.engine.work import Kind, Placement, Work, marker
from millstream.tracing.record.records import Label


@runtime_checkable
class Peer(Protocol):
    """An allocator that can copy straight into the memory of any other that is one."""

    def send(self, source: Array, peer: Any, target: Array) -> None:
        """`target` has no gaps, has the same shape and dtype, and is used by nothing else."""


def copy_to(
    buffer: Buffer, source: DeviceContext, target: DeviceContext, out: Buffer | None, site: Site
) -> Buffer:
    target.engine.check_open()
    stream, layout = target.current_stream(), buffer.layout
    if out is not None:
        target.require(out, "out=", True)
        if layout is not None and out.layout is not None:
            check_fits(layout, out.layout)
    if source is target:
        return buffer if out is None else ops.copy(buffer, out=out)
    direct = isinstance(source.allocator, Peer) and isinstance(target.allocator, Peer)
    return (_directly if direct else _through_host)(buffer, source, stream, out, site)


def _preflight(buffer: Buffer, stream: BaseStream, work: Work, site: Site) -> None:
    """The source's task will come after the buffer's writers, and so then will the target's."""
    accesses = buffer.region.accesses() if stream.context.order else ()
    stream.preflight(work, site, [user for user, _, wrote in accesses if wrote], 1)


class _Delivery(Upload):
    """An upload of what its one input, a download on another device, brings."""

    def __init__(self, out: Buffer, allocator: Allocator) -> None:
        super().__init__(None, out, allocator)  # type: ignore[arg-type]

    def run(self, node: Node) -> None:
        self._values = self.inputs[0].value
        super().run(node)


def _through_host(
    buffer: Buffer, source: DeviceContext, stream: BaseStream, out: Buffer | None, site: Site
) -> Buffer:
    target, layout = stream.context, buffer.layout
    if out is None and layout is None:
        stream.preflight(marker(Kind.WAIT), site, (), 1)
        sent = host.download(source, buffer, site).outcome
        upload = ResultUpload(stream, sent, site, buffer.outline())
        upload.submit()
        return upload.out
    if out is None:
        assert layout is not None
        out = Buffer.over(target.pool.allocate(layout_like(layout), stream.reuse_strand, site))
    work = _Delivery(out, target.allocator)
    _preflight(buffer, stream, work, site)
    work.inputs = (host.download(source, buffer, site).outcome,)
    stream.put(work, site)
    return out


class _Send(Download):
    """Copies into memory that no task of the target's is using, and so waits for no stream."""

    def __init__(
        self, buffer: Buffer, sender: Allocator, peer: Allocator, land: Callable[[Layout], Array]
    ) -> None:
        super().__init__(buffer, sender)
        self.label = Label("send", "copy", self.label.shapes, self.label.nbytes)
        self.placement = max(self.placement, Placement.DEVICE)  # It may block on the peer.
        self.exempt = True
        self._peer = peer
        self._land = land

    def run(self, node: Node) -> Any:
        source = self._places[0].resolve()
        landing = self._land(layout_like(source.layout))
        cast("Peer", self._allocator).send(source.array, self._peer, landing)
        return landing, source.layout

    def release(self) -> None:
        super().release()
        vars(self).pop("_land", None)


class _Receipt(Transfer):
    """Gives what was sent its place in the target's order, and moves it if it landed elsewhere."""

    def __init__(
        self, out: Buffer, landing: Buffer, output: DynamicOutput | None, allocator: Allocator
    ) -> None:
        layouts = [] if out.layout is None else [out.layout]
        label = Label("receive", "copy", layouts, sum(each.nbytes for each in layouts))
        self._moves = out is not landing
        buffers = [out, landing] if self._moves else [out]
        super().__init__(label, Kind.COPY, allocator, buffers)
        self._overwrites(buffers)
        self._output = output

    def run(self, node: Node) -> None:
        if self._output is not None:
            self._output.publish()
        if self._moves:
            landed, layout = self.inputs[0].value
            target = self._places[0].resolve()
            check_fits(layout, target.layout)
            self._allocator.copy(target.array, landed)

    def release(self) -> None:
        super().release()
        self._output = None


def _directly(
    buffer: Buffer, source: DeviceContext, stream: BaseStream, out: Buffer | None, site: Site
) -> Buffer:
    target, layout, output = stream.context, buffer.layout, None
    if layout is None:
        output = DynamicOutput(target, buffer.outline())
        landing = Buffer.of_output(output)
    elif (
        out is not None and out.layout is layout_like(layout) and not out.lease.storage.unfinished()
    ):
        landing = out
    else:
        landing = Buffer.over(target.pool.allocate(layout_like(layout), None, site))
    out = landing if out is None else out
    storage, array = landing.lease.storage, landing.array

    def land(layout: Layout) -> Array:
        return array if output is None else output.allocate(layout, site)

    receipt, sent = _Receipt(out, landing, output, target.allocator), Outcome()
    _preflight(buffer, stream, receipt, site)
    receipt.inputs = (sent,)
    send = _Send(buffer, source.allocator, target.allocator, land)
    last_users = cast("list[Node]", storage.unfinished())  # If the pool is at its limit.
    try:
        source.submit(send, source.engine.host_lane, site, last_users, sent)
        stream.put(receipt, site)
    except BaseException:
        if sent.node is not None:  # Ctrl-C came between the two, and the pool must know of it.
            storage.hold(sent.node)
        raise
    return out
