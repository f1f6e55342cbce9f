"""Buffers that lie side by side in one allocation."""

from collections.abc import Callable, Iterable

import numpy as np

from millstream.base.errors import DTypeError, UsageError
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout, layout_of
from millstream.memory.pool.pool import Pool
from millstream.memory.spec import Spec, round_up


def allocate_contiguous(
    specs: Iterable[object], allocate: Callable[[Layout], Buffer]
) -> tuple[Buffer, list[Buffer]]:
    layouts = [_layout(spec) for spec in specs]
    offsets = []
    end = 0
    for layout in layouts:
        # NumPy aligns a complex number as it does one half, but PyTorch crashes on that.
        is_complex = layout.dtype.kind == "c"
        offsets.append(
            round_up(end, layout.dtype.itemsize if is_complex else layout.dtype.alignment)
        )
        end = offsets[-1] + layout.nbytes
    dtypes = {layout.dtype for layout in layouts}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype("uint8")
    whole = allocate(layout_of((end // dtype.itemsize,), dtype))
    return whole, [whole.at(*place) for place in zip(layouts, offsets, strict=True)]


def _layout(spec: object) -> Layout:
    if not isinstance(spec, Spec):
        if not (isinstance(spec, tuple | list) and len(spec) == 2):
            raise DTypeError(f"allocate_contiguous() takes (shape, dtype) pairs, not {spec!r}.")
        spec = Spec(*spec)
    return layout_of(spec.shape, spec.dtype)


def free_parts(pool: Pool, whole: Buffer, keep: list[Buffer]) -> list[Buffer]:
    lease = whole.lease
    if whole.known_layout() is None or lease.block is None or not pool.owns(lease.block):
        raise UsageError("free_parts() needs a buffer of known shape, in the device's own memory.")
    spans = []
    for buffer in keep:
        layout = buffer.known_layout()
        if buffer.lease is not lease or layout is None:
            raise UsageError(f"keep= must hold views of the buffer being freed, unlike {buffer!r}.")
        if layout.size:
            spans.append((buffer.offset + layout.low, buffer.offset + layout.high))
        else:
            spans.append((lease.block.offset - lease.base,) * 2)
    for buffer, part in zip(keep, pool.carve(lease, spans), strict=True):
        buffer.lease = part
    return keep
