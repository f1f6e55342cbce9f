"""Segments of PyTorch's memory, and copies into and out of them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import numpy as np
import torch

from millstream.base.errors import DTypeError, UsageError
from millstream.memory.allocator import Foreign, HostAllocator, HostArray, Span, Wait, host_copy
from millstream.memory.layout import Layout, memory_order
from millstream.memory.spec import ALIGNMENT, has_padding
from millstream.scheduler.backends.pytorch import arrays, dlpack, guard
from millstream.scheduler.backends.pytorch.arrays import TORCH_DTYPES, Bytes, Native
from millstream.scheduler.backends.pytorch.drivers import Accelerator, NativeEvent, fault_of
from millstream.scheduler.backends.pytorch.native_streams import NativeStreams
from millstream.scheduler.backends.pytorch.staging import Staging
from millstream.streams.engine.core import Node

_LARGEST = 2**62  # PyTorch can't even refuse a size that overflows int64.


@attrs.define
class _Adopted:
    segment: Any
    address: int
    layout: Layout
    writable: bool
    unfinished: Callable[[], Wait | None]


class _TorchAllocator:
    on_host = False
    expresses = staticmethod(arrays.expresses)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def ordered(self, node: Node | None = None) -> AbstractContextManager[object]:
        """Within this, the thread's ops go to the task's stream. Leaving it waits for them."""
        return contextlib.nullcontext()

    def queued(self) -> Wait | None:
        return None

    def adopt(self, source: object) -> Foreign:
        try:
            tensor, writable = (
                (source, True)
                if isinstance(source, torch.Tensor)
                else dlpack.from_accelerator(source)
            )
            if tensor.device != self.device:
                raise ValueError(f"it is on {tensor.device}, not {self.device}")
            if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
                raise ValueError("its memory doesn't hold its values one by one")
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise _cant_wrap(source, error) from error
        layout = arrays.layout_of_tensor(tensor)
        start = tensor.storage_offset() * layout.dtype.itemsize
        segment = tensor.untyped_storage()[start : start + layout.high]
        writable = writable and not layout.repeats
        return _Adopted(segment, tensor.data_ptr(), layout, writable, self.queued)

    def guard(
        self, name: str, run: Callable[..., object], needs_out: bool, written: Sequence[int]
    ) -> Callable[..., Any]:
        return guard.Guarded(name, run, needs_out, written, self.device)

    alias = staticmethod(arrays.alias)

    def replicate(self, originals: Sequence[Native]) -> list[Native]:
        with self.ordered():
            return arrays.replicate(originals)

    def native(self, array: Native) -> torch.Tensor:
        if isinstance(array, Bytes):
            raise UsageError(
                f"PyTorch has no tensor for this {array.layout}, given its dtype or its strides. "
                "Borrow a copy() or an astype() of the buffer, or leave native= out."
            )
        return array

    def to_host(self, array: Native) -> HostArray:
        raise NotImplementedError

    def from_host(self, target: Native, values: HostArray) -> None:
        raise NotImplementedError

    def copy(self, target: Native, source: Native) -> None:
        to, of = arrays.dtype_of(target), arrays.dtype_of(source)
        if to != of and not (to in TORCH_DTYPES and of in TORCH_DTYPES):
            self.from_host(target, self.to_host(source))
            return
        with self.ordered():
            values = arrays.gather(source)
            if arrays.may_overlap(arrays.tensor_of(target), values):
                values = values.clone()
            arrays.scatter(target, values)

    def zero(self, array: Native) -> None:
        with self.ordered():
            arrays.tensor_of(array).zero_()


class SharedAllocator(_TorchAllocator):
    """For PyTorch's CPU. Segments are the host's memory maps, so any part can be given back."""

    shares_memory = True
    can_discard = HostAllocator.can_discard
    to_host = staticmethod(arrays.as_numpy)

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._host = host = HostAllocator()
        self.capacity, self.reserve, self.discard = host.capacity, host.reserve, host.discard

    def array(self, segment: Any, offset: int, layout: Layout) -> Native:
        if not isinstance(segment, torch.UntypedStorage):
            segment = torch.from_numpy(np.frombuffer(segment, np.uint8)).untyped_storage()
        return arrays.carve(segment, offset, layout)

    def adopt(self, source: object) -> Foreign:
        if isinstance(source, torch.Tensor):
            return super().adopt(source)
        # Unlike PyTorch, NumPy takes any strides, and knows whether it may write.
        foreign = self._host.adopt(source)
        layout = foreign.layout
        if layout.dtype in TORCH_DTYPES and foreign.address % layout.dtype.itemsize:
            raise _cant_wrap(source, "its elements are not aligned")
        span = np.asarray(Span(foreign.segment, foreign.address, foreign.segment.size, True))
        return _Adopted(span, foreign.address, layout, foreign.writable, self.queued)

    def download(self, array: Native) -> HostArray:
        return host_copy(self.to_host(array))

    def from_host(self, target: Native, values: HostArray) -> None:
        self.to_host(target)[...] = values

    def send(self, source: Native, peer: _TorchAllocator, target: Native) -> None:
        if isinstance(peer, StagingAllocator) and _is_pinned(source):
            peer.copy(target, source)
        else:
            peer.from_host(target, self.to_host(source))


class StagingAllocator(_TorchAllocator):
    """For a device with memory of its own, which values reach through pinned memory.

    A segment is a storage, which goes back to PyTorch when its last array is dropped. While a task
    is being issued, a copy joins its stream. Elsewhere it is complete on return.
    """

    shares_memory = can_discard = False
    array = staticmethod(arrays.carve)

    def __init__(self, driver: Accelerator, streams: NativeStreams, staging: Staging) -> None:
        super().__init__(driver.device)
        self._driver = driver
        self._streams = streams
        self._staging = staging
        # PyTorch hands out memory that is still in use, if its users are on the current stream.
        # This one has none of the device's tasks, but the whole process shares PyTorch's streams.
        self._stream = driver.new_stream(urgent=True)
        self._unready = weakref.WeakKeyDictionary[torch.UntypedStorage, NativeEvent]()

    def ordered(self, node: Node | None = None) -> AbstractContextManager[object]:
        return self._streams.ordered(node)

    def queued(self) -> Wait | None:
        event = self._driver.end_of(self._driver.current_stream())
        return None if event is None else event.synchronize

    def capacity(self) -> int:
        return self._driver.capacity()

    def reserve(self, nbytes: int) -> torch.UntypedStorage:
        try:
            with self._driver.using(self._stream):
                storage = self._storage(nbytes)
                if storage.data_ptr() % ALIGNMENT:
                    del storage
                    storage = self._storage(nbytes + ALIGNMENT)
            event = self._driver.end_of(self._stream)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error.with_traceback(None)
        except RuntimeError as error:
            raise fault_of(error) from error
        start = -storage.data_ptr() % ALIGNMENT
        segment: torch.UntypedStorage = storage[start : start + nbytes]
        if event is not None:
            self._unready[segment] = event
        return segment

    def _storage(self, nbytes: int) -> torch.UntypedStorage:
        size = min(nbytes, _LARGEST)
        return torch.empty(size, dtype=torch.uint8, device=self.device).untyped_storage()

    def unready(self, segment: torch.UntypedStorage) -> Wait | None:
        event = self._unready.get(segment)
        return None if event is None else functools.partial(self._await_ready, segment, event)

    def _await_ready(self, segment: torch.UntypedStorage, event: NativeEvent) -> None:
        event.synchronize()
        self._unready.pop(segment, None)

    def discard(self, segment: object, offset: int, nbytes: int) -> None:
        pass

    def to_host(self, array: Native) -> HostArray:
        with self._streams.ordered() as native:
            values = self.download(array)
            native.drain()
        return values

    def download(self, array: Native) -> HostArray:
        # The result is ordinary memory, since pinned memory is scarce and the caller may keep it.
        order = arrays.order_of(array)
        values = np.empty([array.shape[axis] for axis in order], arrays.dtype_of(array))
        values = values.transpose(np.argsort(order).tolist())
        self._download(values, array)
        return values

    def _download(self, values: HostArray, array: Native) -> None:
        """`values` has no gaps, and its axes may lie in any order."""
        order = memory_order(values.shape, values.strides)
        with self._streams.ordered() as native:
            tensor = arrays.gather(array)
            tensor = tensor.permute((*order, *range(len(order), tensor.ndim)))
            self._staging.download(native, values.transpose(order), tensor.contiguous())

    def from_host(self, target: Native, values: HostArray) -> None:
        packed = np.asarray(values, arrays.dtype_of(target), order="C")
        if packed.shape != target.shape:
            packed = np.broadcast_to(packed, target.shape).copy()
        if has_padding(packed.dtype):  # It travels as raw bytes.
            packed = host_copy(packed)
        with self._streams.ordered() as native:
            in_place = isinstance(target, torch.Tensor) and target.is_contiguous()
            landing = arrays.tensor_of(target) if in_place else arrays.empty_like(target)
            self._staging.upload(native, landing, packed)
            if not in_place:
                arrays.scatter(target, landing)

    def send(self, source: Native, peer: _TorchAllocator, target: Native) -> None:
        if isinstance(peer, SharedAllocator) and not _is_pinned(target):
            self._download(peer.to_host(target), source)
        elif peer.device.type in ("cpu", self.device.type):
            self.copy(target, source)
        else:  # PyTorch can't copy between accelerators of two makes.
            peer.from_host(target, self.to_host(source))


def _is_pinned(array: Native) -> bool:
    return isinstance(array, torch.Tensor) and array.is_contiguous() and array.is_pinned()


def _cant_wrap(source: object, reason: object) -> DTypeError:
    return DTypeError(
        f"Can't wrap this {type(source).__name__} without a copy ({reason}). Pass a tensor or a "
        "DLPack object that is on this device, or copy it in with stream.upload()."
    )
