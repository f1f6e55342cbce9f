"""Segments of PyTorch's memory, and copies into and out of them."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from millstream.base.errors import DTypeError
from millstream.memory.allocator import Foreign, HostAllocator, HostArray, Span
from millstream.memory.spec import ALIGNMENT, DType, Layout, Shape, layout_of
from millstream.scheduler.pytorch import arrays, guard
from millstream.scheduler.pytorch.arrays import TORCH_DTYPES, Bytes, Native
from millstream.scheduler.pytorch.drivers import Driver
from millstream.scheduler.pytorch.native_streams import NativeStreams


@attrs.define
class _Adopted:
    segment: Any
    address: int
    layout: Layout
    writable: bool
    _driver: Driver

    def unfinished(self) -> Callable[[], None] | None:
        event = self._driver.record(self._driver.current_stream())
        return None if event.query() else event.synchronize


class _TorchAllocator:
    """A segment is a storage, which goes back to PyTorch when its last array is dropped."""

    on_host = False
    can_discard = False
    expresses = staticmethod(arrays.expresses)
    array = staticmethod(arrays.carve)

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def capacity(self) -> int:
        return self._driver.capacity()

    def reserve(self, nbytes: int) -> torch.UntypedStorage:
        try:
            storage = self._storage(nbytes)
            if storage.data_ptr() % ALIGNMENT:
                del storage
                storage = self._storage(nbytes + ALIGNMENT)
        except (RuntimeError, TypeError) as error:  # The second is for a size beyond int64.
            raise MemoryError(str(error)) from None
        start = -storage.data_ptr() % ALIGNMENT
        return storage[start : start + nbytes]

    def _storage(self, nbytes: int) -> torch.UntypedStorage:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._driver.device).untyped_storage()

    def discard(self, segment: Any, offset: int, nbytes: int) -> None:
        pass

    def adopt(self, source: object) -> Foreign:
        try:
            tensor = source if isinstance(source, torch.Tensor) else torch.from_dlpack(source)
            if tensor.device != self._driver.device:
                raise ValueError(f"it is on {tensor.device}, not {self._driver.device}")
            if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
                raise ValueError("its memory doesn't hold its values one by one")
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise _cant_wrap(source, error) from error
        layout = arrays.layout_of_tensor(tensor)
        start = tensor.storage_offset() * layout.dtype.itemsize
        segment = tensor.untyped_storage()[start : start + layout.high]
        writable = 0 not in layout.strides
        return _Adopted(segment, tensor.data_ptr(), layout, writable, self._driver)

    def guard(self, name: str, run: Callable[..., Any], needs_out: bool) -> Callable[..., Any]:
        return guard.Guarded(name, run, needs_out, self._driver.device)

    def to_host(self, array: Native) -> HostArray:
        raise NotImplementedError

    def from_host(self, target: Native, values: HostArray) -> None:
        raise NotImplementedError

    def copy(self, target: Native, source: Native) -> None:
        to, of = arrays.dtype_of(target), arrays.dtype_of(source)
        if to != of and not (to in TORCH_DTYPES and of in TORCH_DTYPES):
            self.from_host(target, self.to_host(source))
            return
        values = arrays.gather(source)
        if arrays.may_overlap(target.tensor if isinstance(target, Bytes) else target, values):
            values = values.clone()
        arrays.scatter(target, values)

    def zero(self, array: Native) -> None:
        (array.tensor if isinstance(array, Bytes) else array).zero_()


class SharedAllocator(_TorchAllocator):
    """For a device whose memory is the host's, so that NumPy can use it in place."""

    def adopt(self, source: object) -> Foreign:
        if isinstance(source, torch.Tensor):
            return super().adopt(source)
        # Unlike PyTorch, NumPy takes any strides, and knows whether it may write.
        foreign = HostAllocator().adopt(source)
        layout = foreign.layout
        if layout.dtype in TORCH_DTYPES and foreign.address % layout.dtype.itemsize:
            raise _cant_wrap(source, "its elements are not aligned")
        span = np.asarray(Span(foreign.segment, foreign.address, foreign.segment.size, True))
        segment = torch.from_numpy(span).untyped_storage()
        return _Adopted(segment, foreign.address, layout, foreign.writable, self._driver)

    def to_host(self, array: Native) -> HostArray:
        return arrays.as_numpy(array)

    def download(self, array: Native) -> HostArray:
        return self.to_host(array).copy()

    def from_host(self, target: Native, values: HostArray) -> None:
        self.to_host(target)[...] = values


class StagingAllocator(_TorchAllocator):
    """For a device with memory of its own, which values reach through pinned memory.

    While a task is being issued, a copy joins its stream. Elsewhere it is complete on return.
    """

    def __init__(self, driver: Driver, streams: NativeStreams) -> None:
        super().__init__(driver)
        self._streams = streams

    def _storage(self, nbytes: int) -> torch.UntypedStorage:
        # PyTorch hands out memory that queued work still uses, if that is on the current stream.
        stream = self._streams.idle_stream
        with self._driver.using(stream):
            storage = super()._storage(nbytes)
        self._driver.record(stream).synchronize()
        return storage

    def to_host(self, array: Native) -> HostArray:
        with self._streams.ordered() as native:
            values = self.download(array)
            native.drain()
        return values

    def download(self, array: Native) -> HostArray:
        # The result is ordinary memory, since pinned memory is scarce and the caller may keep it.
        values = np.empty(array.shape, arrays.dtype_of(array))
        with self._streams.ordered() as native:
            tensor, staged = self._staging(values.shape, values.dtype)
            tensor.copy_(arrays.gather(array), non_blocking=True)
            native.then(functools.partial(np.copyto, values, staged))
        return values

    def from_host(self, target: Native, values: HostArray) -> None:
        with self._streams.ordered() as native:
            tensor, staged = self._staging(tuple(target.shape), arrays.dtype_of(target))
            staged[...] = values
            if isinstance(target, Bytes):
                on_device = torch.empty_like(tensor, device=self._driver.device)
                arrays.scatter(target, on_device.copy_(tensor, non_blocking=True))
            else:
                target.copy_(tensor, non_blocking=True)
            native.then(lambda: staged)  # Which keeps the memory until the device has read it.

    def copy(self, target: Native, source: Native) -> None:
        with self._streams.ordered():
            super().copy(target, source)

    def zero(self, array: Native) -> None:
        with self._streams.ordered():
            super().zero(array)

    def _staging(self, shape: Shape, dtype: DType) -> tuple[torch.Tensor, HostArray]:
        """Pinned memory, as `arrays.gather` would give it and as a NumPy array."""
        nbytes = layout_of(shape, dtype).nbytes
        raw = self._driver.pinned(nbytes or dtype.itemsize)[:nbytes]
        staged = np.ndarray(shape, dtype, raw.numpy())
        if dtype in TORCH_DTYPES:
            return raw.view(TORCH_DTYPES[dtype]).view(shape), staged
        return raw.view(*shape, dtype.itemsize), staged


def _cant_wrap(source: object, reason: object) -> DTypeError:
    return DTypeError(
        f"Can't wrap this {type(source).__name__} without a copy ({reason}). Pass a tensor or a "
        "DLPack object that is on this device, or copy it in with stream.upload()."
    )
