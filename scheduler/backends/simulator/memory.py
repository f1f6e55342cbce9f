"""Simulated memory: full of garbage until it is written."""

import functools
from typing import Any

import numpy as np

from millstream.base.sites import Site
from millstream.memory.allocator import HostAllocator
from millstream.memory.core import Lease
from millstream.memory.layout import Layout
from millstream.memory.pool.blocks import Block
from millstream.memory.pool.pool import Pool
from millstream.memory.spec import has_padding
from millstream.scheduler.backends.simulator.executor import Simulator
from millstream.scheduler.backends.simulator.world import World

_GARBAGE = 0xFF  # NaN in every float type, and -1 in every signed integer type.


@functools.cache
def _host_capacity() -> int:
    return HostAllocator().capacity()


class ValuesAllocator(HostAllocator):
    def __init__(self, world: World, executor: Simulator) -> None:
        self.world = world
        self.executor = executor

    def capacity(self) -> int:
        return _host_capacity()  # Asking the system takes longer than a whole small schedule.


class GarbagePool(Pool):
    """Spoils each block that it hands out, so that reading what was never written shows."""

    allocator: ValuesAllocator
    reuses = False

    def _provide(
        self, lease: Lease, layout: Layout, strand: object, site: Site, wait: bool, spared: int
    ) -> Block:
        self.allocator.world.allocating(site)
        block = super()._provide(lease, layout, strand, site, wait, spared)
        if has_padding(layout.dtype):  # It is to be wiped.
            return block
        spoil = functools.partial(_spoil, block.segment, block.offset, block.size)
        if wait and not all(user.done for user in block.users):
            self.allocator.executor.before_use[lease.storage] = spoil
        else:
            spoil()
        return block


def _spoil(segment: Any, offset: int, nbytes: int) -> None:
    np.ndarray(nbytes, np.uint8, segment, offset).fill(_GARBAGE)
