"""`pause`: an await that a schedule may make as long as it likes."""

from millstream.streams.loop.current import current_bridge
from millstream.testing.loops.protocol import Delay
from millstream.testing.places import calling_line
from millstream.testing.run.stage import stages


async def pause() -> None:
    """An await of any length, to stand for I/O: other tasks may get any distance ahead.

    Outside `explore` and `replay`, it is a checkpoint.
    """
    bridge = current_bridge()
    stage = stages.get(bridge)
    if stage is None:
        await bridge.checkpoint()
        return
    over = bridge.flag()
    delay = Delay("pause", stage.loop.number(), over.set, "the end of a pause", calling_line())
    stage.add_delay(delay)
    try:
        await over.wait()
    finally:
        stage.withdraw(delay)
