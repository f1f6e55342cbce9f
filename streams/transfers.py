"""Work that moves values between the host and a device, or only zeroes them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.memory.allocator import Allocator, HostArray
from millstream.memory.buffer import Buffer
from millstream.memory.spec import Layout, as_dtype
from millstream.streams.node import Node
from millstream.streams.work import PENDING, Work
from millstream.tracing.records import Label

CHEAP_BYTES = 32 << 10
"""Copying or zeroing this much takes about a microsecond: far less than waking a worker."""


def snapshot(values: object) -> HostArray:
    if isinstance(values, Buffer):
        raise DTypeError(f"{values!r} is on a device already. Use buffer.copy() or buffer.to().")
    try:
        array = np.array(values, order="C")
    except ValueError as error:
        raise ShapeError(f"Can't make an array of this {type(values).__name__}: {error}") from None
    as_dtype(array.dtype)
    return array


def check_fits(values: Layout | HostArray, out: Layout) -> None:
    if values.shape != out.shape:
        raise ShapeError(f"Can't copy shape {values.shape} into {out}: the shapes must be equal.")
    if not np.can_cast(values.dtype, out.dtype, "same_kind"):
        raise DTypeError(f"Can't copy {values.dtype} into {out}. Convert it with astype() first.")


def _label(name: str, category: Any, buffers: Sequence[Buffer]) -> Label:
    layouts = [buffer._layout for buffer in buffers if buffer._layout is not None]
    return Label(name, category, layouts, sum(layout.nbytes for layout in layouts))


class Transfer(Work):
    """Work on whole buffers that needs no plan."""

    def __init__(self, label: Label, allocator: Allocator, buffers: Sequence[Buffer]) -> None:
        self.label = label
        self._allocator = allocator
        self._places = [buffer._place() for buffer in buffers]
        known = len(label.shapes) == len(buffers)
        self.cheap = known and label.nbytes <= CHEAP_BYTES
        self.native = known

    def _overwrites(self, buffers: Sequence[Buffer]) -> None:
        self.writes = [buffer._region for buffer in buffers]
        # A view of unknown shape stands for its whole buffer, which writing it must not heal.
        self.reads = [buffer._region for buffer in buffers if buffer._pending is not None]

    def release(self) -> None:
        self.reads = self.writes = ()
        self._places.clear()


class Upload(Transfer):
    def __init__(self, values: HostArray, out: Buffer, allocator: Allocator) -> None:
        super().__init__(_label("upload", "copy", [out]), allocator, [out])
        self._overwrites([out])
        self._values = values

    def run(self, node: Node) -> None:
        target = self._places[0].resolve()
        check_fits(self._values, target.layout)
        self._allocator.from_host(target.array, self._values)

    def release(self) -> None:
        super().release()
        del self._values


class Download(Transfer):
    def __init__(self, source: Buffer, allocator: Allocator) -> None:
        super().__init__(_label("download", "copy", [source]), allocator, [source])
        self.reads = [source._region]

    def run(self, node: Node) -> HostArray:
        return self._allocator.download(self._places[0].resolve().array)


class Clean(Transfer):
    def __init__(self, buffers: Sequence[Buffer], allocator: Allocator) -> None:
        super().__init__(_label("atomic_clean", "kernel", buffers), allocator, buffers)
        self._overwrites(buffers)

    def run(self, node: Node) -> None:
        for place in self._places:
            self._allocator.zero(place.resolve().array)


class Borrow(Transfer):
    """Holds a buffer's place in the order while the host has its memory."""

    light = exempt = True

    def __init__(
        self, buffer: Buffer, write: bool, allocator: Allocator, on_ready: Callable[[], None]
    ) -> None:
        super().__init__(_label("borrow", "function", [buffer]), allocator, [buffer])
        self.cheap = self.native = False
        self.reads = [buffer._region]
        self.writes = self.reads if write else ()
        self._on_ready = on_ready

    def run(self, node: Node) -> object:
        node.lane.core.bridge.post(self._on_ready)
        return PENDING
