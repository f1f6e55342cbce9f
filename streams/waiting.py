"""How an async task waits for a device's task. All of this runs on the loop's thread."""

from collections.abc import Sequence
from contextvars import ContextVar

from millstream.base.errors import UsageError
from millstream.base.log import logger
from millstream.streams.checks.deadlock import Await
from millstream.streams.checks.races import observe
from millstream.streams.engine.node import SUSPENDED, Node
from millstream.streams.loop.bridge import Body, Bridge, Flag, uninterrupted
from millstream.streams.loop.current import current_bridge

current_body: ContextVar[tuple[Node, Body] | None] = ContextVar("millstream body", default=None)
"""The async function or borrow whose block this code is in, or was started from."""

_FIRST_REVIEW, _LONGEST_REVIEW = 0.05, 1.0  # Seconds between looks at a doubtful await.


@uninterrupted
async def until(node: Node, or_dropped: bool = False, shield: bool = False) -> None:
    """Wait for a task's end, and for the callbacks of it and of the tasks before it."""
    engine = node.lane.engine
    bridge = engine.bridge
    if node.done or (or_dropped and node.dropped):
        if not (engine.is_open and bridge.is_current()):
            bridge = current_bridge()
        if not shield:
            await bridge.checkpoint()
    elif engine.stranded or not bridge.is_current():
        engine.check_open()
        raise UsageError(f"{node} can be awaited only in the event loop of its device.")
    else:
        inner = None if shield or current_body.get() is None else awaiting(node)
        flag = bridge.task_flag() if inner is None and not shield else bridge.flag()
        wake = flag.set
        try:
            engine.watch(node, wake, or_dropped)
            if shield:
                await bridge.wait_shielded(flag)
            else:
                await (flag.wait() if inner is None else wait_inside_task(bridge, flag, inner))
        finally:
            engine.unwatch(node, wake)
    if bridge.inbox:
        bridge.drain()
    if node.callbacks:
        bridge.call_as_posted(engine.fire, node)
    observe(node)


def awaiting(target: Node) -> Await | None:
    """The caller's wait for `target`, if that can hold up a task. Raises if it could never end."""
    inside = current_body.get()
    if inside is None or inside[0].done or (tie := inside[1].tie()) is None:
        return None
    return Await(inside[0], target, tie)


async def wait_inside_task(bridge: Bridge, flag: Flag, wait: Await) -> None:
    try:
        wait.begin()
        pause = _FIRST_REVIEW
        while wait.doubtful:
            await bridge.wait_at_most(flag, pause)
            if flag.is_set():
                return
            wait.review()
            pause = min(2 * pause, _LONGEST_REVIEW)
        await flag.wait()
    finally:
        wait.end()


def worth_waiting_for(cancelled: Sequence[Node], error: BaseException) -> bool:
    """Whether a scope that `error` has left is to wait for these. A second Ctrl-C says no."""
    presses = current_bridge().interruptions(error)
    if presses == 1:
        on_threads = [node for node in cancelled if not (node.done or node.state is SUSPENDED)]
        if on_threads:
            logger.warning(
                "Interrupted. Waiting for %s%s to return. Press Ctrl-C again to stop waiting.",
                on_threads[0],
                f" and {len(on_threads) - 1} more" if len(on_threads) > 1 else "",
            )
    return presses < 2
