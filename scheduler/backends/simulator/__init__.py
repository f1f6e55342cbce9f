"""The simulated back end: real values, no threads, and virtual time."""

import weakref

from millstream.scheduler.backends.kinds import Backend
from millstream.scheduler.backends.simulator.costs import CostModel
from millstream.scheduler.backends.simulator.executor import Simulator
from millstream.scheduler.backends.simulator.memory import GarbagePool, ValuesAllocator
from millstream.scheduler.backends.simulator.world import Guest, World
from millstream.scheduler.options import Options
from millstream.streams.loop.bridge import Bridge
from millstream.streams.loop.current import current_bridge

# The devices of one loop share a clock, for as long as any of them lives.
_guests = weakref.WeakValueDictionary[Bridge, Guest]()


def simulated(options: Options, world: World) -> Backend:
    """A back end whose steps `world` takes. It runs the CPU's kernels."""
    executor = Simulator(
        world, like_cpu=world.like_cpu and options.kind == "cpu", debug=options.debug
    )
    if world.shapes is not None:
        return Backend(executor, world.shapes, ("sim", "cpu"), options)
    allocator = ValuesAllocator(world, executor)
    return Backend(executor, allocator, ("sim", "cpu"), options, GarbagePool)


def open_backend(options: Options) -> Backend:
    """The "sim" kind, on an ordinary event loop."""
    bridge = current_bridge()
    guest = _guests.get(bridge)
    if guest is None:
        guest = _guests[bridge] = Guest(bridge, CostModel())
    return simulated(options, guest)
