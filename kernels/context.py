"""What kernels and graphs keep on a device."""

from typing import Any, cast
from weakref import WeakKeyDictionary

from millstream.kernels.plans import PlanCache
from millstream.memory.allocator import Allocator
from millstream.streams.context import BaseStream, DeviceContext
from millstream.streams.engine.engine import Engine


class KernelContext(DeviceContext):
    def __init__(
        self,
        device: object,
        engine: Engine,
        allocator: Allocator,
        ops: object,
        kernel_kinds: tuple[str, ...],
    ) -> None:
        DeviceContext.__init__(self, device, engine, allocator, ops)
        self.kernel_kinds = kernel_kinds  # Whose implementations it runs, the most specific first.
        self.plans = PlanCache()
        self.backed_off: set[str] = set()  # The kernels for which it has warned of that.
        self.recordings: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # Each graph's.


def context_of(stream: BaseStream) -> KernelContext:
    return cast(KernelContext, stream._context)
