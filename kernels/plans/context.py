"""What kernels and graphs keep on a device."""

import functools
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakSet

from millstream.memory.allocator import Allocator
from millstream.streams.context import DeviceContext
from millstream.streams.core import BaseStream
from millstream.streams.engine.engine import Engine

if TYPE_CHECKING:
    from millstream.kernels.plans.cache import PlanCache


class KernelContext(DeviceContext):
    def __init__(
        self,
        device: object,
        engine: Engine,
        allocator: Allocator,
        kernel_kinds: tuple[str, ...],
    ) -> None:
        super().__init__(device, engine, allocator)
        self.kernel_kinds = kernel_kinds  # Whose implementations it runs, the most specific first.
        self.backed_off: set[str] = set()  # The kernels for which it has warned of that.
        self.graphs = WeakSet[Any]()  # Those that have recordings for it in their `caches`.

    @functools.cached_property
    def plans(self) -> "PlanCache":
        """A program that launches no kernel never imports their machinery."""
        from millstream.kernels.plans.cache import PlanCache

        return cast("PlanCache", vars(self).setdefault("plans", PlanCache()))

    def release_caches(self) -> None:
        for graph in list(self.graphs):
            graph.caches.pop(self, None)
        if "plans" in vars(self):
            self.plans.close()


def context_of(stream: BaseStream) -> KernelContext:
    return cast(KernelContext, stream.context)
