"""The checks that the `device` fixture makes at a test's end."""

import gc
import time

from millstream.base.sites import quote
from millstream.base.units import size_text
from millstream.scheduler.device import Device
from millstream.testing.errors import LeakError
from millstream.testing.run.audit import leak

_GRACE = 3.0  # Seconds. Without it, whether a task counts as leaked would depend on its speed.
_MOST_BUFFERS = 5


async def check_tasks(device: Device) -> None:
    engine = device.engine
    deadline = time.monotonic() + _GRACE  # Not the loop's clock, which the test may have stopped.
    remedy = f"They had {_GRACE:g} s to end. Await or cancel them before the test returns."
    while time.monotonic() < deadline:
        if all(node.dropped for node in engine.unfinished()):
            return
        time.sleep(0.001)
        await engine.bridge.checkpoint()
    if error := leak([engine], "The test", remedy):
        raise error


def check_memory(device: Device) -> None:
    for generation in (1, 2):
        if device.statistics().memory.in_use:
            gc.collect(generation)
    memory = device.statistics().memory
    if memory.in_use:
        biggest = device.context.pool.biggest(_MOST_BUFFERS)
        made = [f"  {block.layout}  {quote(block.site)}" for block in biggest if block.site]
        headline = (
            f"The test left {size_text(memory.in_use)} in buffers that something still holds:"
        )
        raise LeakError("\n".join([headline, *made, "Drop or free() them before it returns."]))
