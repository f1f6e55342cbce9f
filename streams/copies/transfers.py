"""Work that moves values between the host and a device, or only zeroes them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.base.sites import Site
from millstream.memory.allocator import Allocator, HostArray, host_copy, readable
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout, layout_like, layout_of
from millstream.memory.spec import as_dtype, has_padding
from millstream.memory.subclasses import check_plain
from millstream.streams.core import BaseStream
from millstream.streams.engine.core import Node, Outcome
from millstream.streams.engine.work import PENDING, Kind, Placement, Work, marker_label
from millstream.streams.task import Task
from millstream.tracing.record.records import Label

CHEAP_BYTES = 32 << 10
"""Copying or zeroing this much takes about a microsecond: far less than waking a worker."""

_NOTHING = np.empty(0)


def snapshot(values: object) -> HostArray:
    if isinstance(values, Buffer):
        raise DTypeError(f"{values!r} is on a device already. Use buffer.copy() or buffer.to().")
    try:
        array = np.array(readable(values), subok=False)
    except ValueError as error:
        raise ShapeError(f"Can't make an array of this {type(values).__name__}: {error}") from None
    as_dtype(array.dtype)
    check_plain(values)
    return host_copy(array) if has_padding(array.dtype) else array


def check_fits(values: Layout | HostArray, out: Layout) -> None:
    if values.shape != out.shape:
        raise ShapeError(f"Can't copy shape {values.shape} into {out}: the shapes must be equal.")
    if not np.can_cast(values.dtype, out.dtype, "same_kind"):
        raise DTypeError(f"Can't copy {values.dtype} into {out}. Convert it with astype() first.")


def _label(name: str, category: Any, buffers: Sequence[Buffer]) -> Label:
    layouts = [buffer.layout for buffer in buffers if buffer.layout is not None]
    return Label(name, category, layouts, sum(layout.nbytes for layout in layouts))


class Transfer(Work):
    """Work on whole buffers that needs no plan."""

    def __init__(
        self, label: Label, kind: Kind, allocator: Allocator, buffers: Sequence[Buffer]
    ) -> None:
        if any(buffer.layout is None for buffer in buffers):
            placement = Placement.WORKER
        else:
            placement = Placement.SPOT if label.nbytes <= CHEAP_BYTES else Placement.DEVICE
        super().__init__(label, kind, placement)
        self._allocator = allocator
        self._places = [buffer.place() for buffer in buffers]

    def _overwrites(self, buffers: Sequence[Buffer]) -> None:
        self.writes = [buffer.region for buffer in buffers]
        # A view of unknown shape stands for its whole buffer, which writing it must not heal.
        self.reads = [buffer.region for buffer in buffers if buffer.pending is not None]

    def release(self) -> None:
        self._places.clear()


class Upload(Transfer):
    def __init__(self, values: HostArray, out: Buffer, allocator: Allocator) -> None:
        super().__init__(_label("upload", "copy", [out]), Kind.COPY, allocator, [out])
        self._overwrites([out])
        self._values = values

    def run(self, node: Node) -> None:
        target = self._places[0].resolve()
        check_fits(self._values, target.layout)
        self._allocator.from_host(target.array, self._values)

    def release(self) -> None:
        super().release()
        self._values = _NOTHING


class Download(Transfer):
    def __init__(self, source: Buffer, allocator: Allocator) -> None:
        super().__init__(_label("download", "copy", [source]), Kind.COPY, allocator, [source])
        self.reads = [source.region]

    def run(self, node: Node) -> HostArray:
        return self._allocator.download(self._places[0].resolve().array)


class Copy(Transfer):
    def __init__(self, source: Buffer, out: Buffer, allocator: Allocator) -> None:
        super().__init__(_label("copy", "copy", [out]), Kind.COPY, allocator, [source, out])
        self.reads, self.writes = [source.region], [out.region]

    def run(self, node: Node) -> None:
        source, out = (place.resolve().array for place in self._places)
        self._allocator.copy(out, source)


class Clean(Transfer):
    def __init__(self, buffers: Sequence[Buffer], allocator: Allocator) -> None:
        super().__init__(_label("atomic_clean", "kernel", buffers), Kind.KERNEL, allocator, buffers)
        self._overwrites(buffers)

    def run(self, node: Node) -> None:
        for place in self._places:
            self._allocator.zero(place.resolve().array)


class Borrow(Transfer):
    """Holds a buffer's place in the order while the host has its memory."""

    def __init__(
        self, buffer: Buffer, write: bool, allocator: Allocator, on_ready: Callable[[], None]
    ) -> None:
        super().__init__(_label("borrow", "function", [buffer]), Kind.BORROW, allocator, [buffer])
        self.placement, self.exempt = Placement.LOOP, True
        self.reads = [buffer.region]
        self.writes = self.reads if write else ()
        self._on_ready = on_ready

    def run(self, node: Node) -> object:
        node.engine.bridge.post(self._on_ready)
        return PENDING


class UploadRequest:
    """A snapshot of an array, and the buffer that is to get it."""

    def __init__(self, stream: BaseStream, array: object, out: object, site: Site) -> None:
        context = stream.context
        context.engine.check_open()
        self.stream = stream
        self.site = site
        self.values = snapshot(array)
        self.outcome = Outcome()
        if out is None:
            self.out = context.allocate(layout_like(self.values), stream.reuse_strand, site)
        else:
            self.out = context.require(out, "out=", True)
            if self.out.layout is not None:
                check_fits(self.values, self.out.layout)

    def submit(self) -> Task:
        work = Upload(self.values, self.out, self.stream.context.allocator)
        self.stream.enqueue(work, self.site, (), self.outcome)
        return Task.giving(self.outcome, self.out)


class CleanRequest:
    """Buffers to be zeroed, in one task."""

    def __init__(
        self, stream: BaseStream, buffers: Sequence[object], site: Site, after: Sequence[Node] = ()
    ) -> None:
        self.stream = stream
        self.site = site
        self.buffers = [stream.context.require(each, "atomic_clean()", True) for each in buffers]
        self.out = buffers[0] if len(buffers) == 1 else tuple(buffers)
        self._after = after

    def submit(self) -> Task:
        work = Clean(self.buffers, self.stream.context.allocator)
        return self.stream.put(work, self.site, self.out, self._after)


class CopyAsideRequest:
    """A copy that the program didn't ask for, and so is ordered by its data alone."""

    def __init__(self, stream: BaseStream, source: Buffer, site: Site) -> None:
        self.stream = stream
        self.site = site
        self.source = source
        self.out = stream.context.allocate(layout_of((), source.dtype), None, site)

    def submit(self) -> Task:
        context, outcome = self.stream.context, Outcome()
        work = Copy(self.source, self.out, context.allocator)
        work.exempt = True
        context.engine.submit(work, context.engine.host_lane, self.site, (), outcome)
        return Task.giving(outcome, self.out)


class PoolWait(Work):
    """Stands for the last users of memory that the pool has handed on."""

    def __init__(self, action: Callable[[], None] | None, asynchronous: bool) -> None:
        # On a GPU, the action may wait for work that the program has queued there itself.
        placement = Placement.WORKER if asynchronous else Placement.LOOP
        super().__init__(marker_label(Kind.POOL), Kind.POOL, placement)
        self._action = action

    def run(self, node: Node) -> None:
        if self._action is not None:
            self._action()
