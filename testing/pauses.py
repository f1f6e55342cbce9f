"""`pause`: an await that a schedule may make as long as it likes."""

import math

from millstream.base.options import seconds
from millstream.streams.loop.current import current_bridge
from millstream.testing.loops.protocol import Delay
from millstream.testing.places import calling_line
from millstream.testing.run.stage import stages


async def pause(at_most: float | None = None) -> None:
    """An await of any length, to stand for I/O: other tasks may get any distance ahead.

    With `at_most`, it lasts no more seconds than that, so a longer timeout around it never fires.
    Outside `explore` and `replay`, it is a checkpoint.
    """
    bound = math.inf if at_most is None else seconds("at_most", at_most)
    bridge = current_bridge()
    stage = stages.get(bridge)
    if stage is None:
        await bridge.checkpoint()
        return
    over = bridge.flag()
    what, number = "the end of a pause", stage.loop.number()
    delay = Delay("pause", number, over.set, what, calling_line(), at_most=bound)
    stage.add_delay(delay)
    try:
        await over.wait()
    finally:
        stage.withdraw(delay)
