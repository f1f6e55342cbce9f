"""Copies between devices: a download on one, and an upload that waits for it on the other."""

from typing import Any

from millstream.base.sites import Site
from millstream.kernels import ops
from millstream.memory.buffer import Buffer
from millstream.memory.spec import layout_of
from millstream.streams.dynamic_output import upload_result
from millstream.streams.node import Node
from millstream.streams.stream import current_stream
from millstream.streams.task import Task
from millstream.streams.transfers import Download, Upload, check_fits
from millstream.streams.work import Work


class _Arrival(Upload):
    """An upload of what a download on another device brings."""

    def __init__(self, download: Work, out: Buffer, allocator: Any) -> None:
        super().__init__(None, out, allocator)  # type: ignore[arg-type]
        self.inputs = (download,)

    def run(self, node: Node) -> None:
        self._values = self.inputs[0].result
        super().run(node)

    def release(self) -> None:
        super().release()
        self.inputs = ()


def copy_to(buffer: Buffer, device: Any, out: Buffer | None, site: Site) -> Buffer:
    source: Any = buffer._owner()
    device._core.check_open()
    stream, layout = current_stream(device), buffer._layout
    if out is not None:
        stream._require(out, "out=", write=True)
        if layout is not None and out._layout is not None:
            check_fits(layout, out._layout)
    if source is device:
        return buffer if out is None else ops.copy(buffer, out=out)

    if out is None and layout is not None:
        packed = layout_of(layout.shape, layout.dtype)
        out = Buffer._over(device._pool.allocate(packed, stream._reuse_lane, site))
    # Like `numpy()`, the download is on no stream and waits only for the buffer's writers.
    download = Download(buffer, source._allocator)
    download.exempt = True
    node = source._core.submit(download, source._core.lone_lane(), site)
    if out is None:
        out = upload_result(stream, Task(node, download), site).out
    else:
        stream._put(_Arrival(download, out, device._allocator), site, (node,))
    assert out is not None
    return out
