"""Copies between the host and an accelerator, through a bounded amount of pinned memory."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import torch

from millstream.base.contexts import bracket
from millstream.memory.allocator import HostArray
from millstream.scheduler.backends.pytorch.drivers import Accelerator
from millstream.scheduler.backends.pytorch.fences import NativeStream

_BUDGET = 64 << 20
_PIECES = 8  # So many fill the budget, which lets the host fill one while the device reads another.
_LEAST_PIECE = 64 << 10


class Staging:
    """Over the budget, a copy waits for its own stream's earlier ones, and never for another's.

    So each stream may hold one piece more. Both methods take contiguous arrays of equal size.
    """

    def __init__(self, driver: Accelerator, memory_limit: int | None) -> None:
        self._driver = driver
        self._budget = min(_BUDGET, memory_limit or _BUDGET)
        self._piece = max(_LEAST_PIECE, _pinned_size(self._budget // _PIECES))
        self._lock = threading.Lock()
        self._held = Counter[NativeStream]()  # Under the lock.

    def upload(self, native: NativeStream, target: torch.Tensor, values: HostArray) -> None:
        for on_device, on_host in self._pieces(target, values):
            with self._pinned(native, len(on_host)) as pinned:
                pinned.numpy()[...] = on_host
                on_device.copy_(pinned, non_blocking=True)

    def download(self, native: NativeStream, values: HostArray, source: torch.Tensor) -> None:
        """`values` has them once the stream has completed what it now holds."""
        for on_device, on_host in self._pieces(source, values):
            with self._pinned(native, len(on_host)) as pinned:
                pinned.copy_(on_device, non_blocking=True)
                native.then(functools.partial(np.copyto, on_host, pinned.numpy()))

    def _pieces(
        self, tensor: torch.Tensor, values: HostArray
    ) -> Iterator[tuple[torch.Tensor, HostArray]]:
        if values.size:
            on_device = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            on_host = values.reshape(-1).view(np.uint8)
            for start in range(0, len(on_host), self._piece):
                yield on_device[start : start + self._piece], on_host[start : start + self._piece]

    @bracket
    def _pinned(self, native: NativeStream, nbytes: int) -> Iterator[torch.Tensor]:
        """Memory that is kept until the stream has completed the copy that the block issues."""
        size = _pinned_size(nbytes)
        while not self._has_room(native, size):
            native.await_oldest()
        pinned = self._driver.pinned(nbytes)
        self._count(native, size)
        yield pinned
        native.then(self._releaser(native, size, [pinned]))
        if size == self._piece:
            native.fence()

    def _releaser(
        self, native: NativeStream, size: int, kept: list[torch.Tensor]
    ) -> Callable[[], None]:
        def release() -> None:
            kept.clear()
            self._count(native, -size)

        return release

    def _has_room(self, native: NativeStream, size: int) -> bool:
        with self._lock:
            return not self._held[native] or self._held.total() + size <= self._budget

    def _count(self, native: NativeStream, change: int) -> None:
        with self._lock:
            self._held[native] += change


def _pinned_size(nbytes: int) -> int:
    """PyTorch rounds pinned blocks up to a power of two."""
    return 1 << (nbytes - 1).bit_length()
