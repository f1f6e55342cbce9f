"""Copies between devices: a download on one, and an upload that waits for it on the other."""

from millstream.base.sites import Site
from millstream.kernels import ops
from millstream.memory.allocator import Allocator
from millstream.memory.buffer import Buffer
from millstream.memory.spec import layout_of
from millstream.streams import host
from millstream.streams.context import DeviceContext
from millstream.streams.dynamic_output import ResultUpload
from millstream.streams.engine.node import Node
from millstream.streams.engine.work import Kind, marker
from millstream.streams.transfers import Upload, check_fits


class _Delivery(Upload):
    """An upload of what its one input, a download on another device, brings."""

    def __init__(self, out: Buffer, allocator: Allocator) -> None:
        super().__init__(None, out, allocator)  # type: ignore[arg-type]

    def run(self, node: Node) -> None:
        self._values = self.inputs[0].result
        super().run(node)


def copy_to(
    buffer: Buffer, source: DeviceContext, target: DeviceContext, out: Buffer | None, site: Site
) -> Buffer:
    target.engine.check_open()
    stream, layout = target.current_stream(), buffer._layout
    if out is not None:
        target.require(out, "out=", True)
        if layout is not None and out._layout is not None:
            check_fits(layout, out._layout)
    if source is target:
        return buffer if out is None else ops.copy(buffer, out=out)

    if out is None and layout is None:
        stream._preflight(marker(Kind.WAIT), site, (), 1)
        upload = ResultUpload(stream, host.download(source, buffer, site)._outcome, site)
        upload.submit()
        return upload.out
    if out is None:
        assert layout is not None
        packed = layout_of(layout.shape, layout.dtype)
        out = Buffer._over(target.pool.allocate(packed, stream._reuse_lane, site))
    work = _Delivery(out, target.allocator)
    # The download will come after the buffer's writers, and so then will the upload.
    writers = (
        [user for user, _, wrote in buffer._region.accesses() if wrote] if target.order else []
    )
    stream._preflight(work, site, writers, 1)
    work.inputs = (host.download(source, buffer, site)._outcome,)
    stream._put(work, site)
    return out
