"""How an async task waits for a device's task. All of this runs on the loop's thread."""

from collections.abc import Sequence

from millstream.base.log import logger
from millstream.streams.engine.core import Node, Wait
from millstream.streams.loop.current import current_bridge
from millstream.streams.loop.interrupts import uninterrupted


@uninterrupted
async def until(node: Node, or_dropped: bool = False, shield: bool = False) -> None:
    """Wait for a task's end, and for the callbacks of it and of the tasks before it."""
    with Wait(node, or_dropped, shielded=shield) as over:
        if over is not None:
            await over
    if not (shield or node.done or (or_dropped and node.dropped)):
        node.engine.check_open()  # Raises, since the device has closed without it.


def worth_waiting_for(cancelled: Sequence[Node], error: BaseException) -> bool:
    """Whether a scope that `error` has left is to wait for these. A second Ctrl-C says no."""
    presses = current_bridge().interruptions(error)
    if presses == 1:
        on_threads = [node for node in cancelled if node.on_thread]
        if on_threads:
            logger.warning(
                "Interrupted. Waiting for %s%s to return. Press Ctrl-C again to stop waiting.",
                on_threads[0],
                f" and {len(on_threads) - 1} more" if len(on_threads) > 1 else "",
            )
    return presses < 2
