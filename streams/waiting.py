"""How the loop learns that a task has ended. All of this runs on the loop's thread."""

from collections.abc import Callable, Sequence

from millstream.base.errors import UsageError
from millstream.streams import ambient, deadlock
from millstream.streams.bridge import Bridge, current_bridge, logger, uninterrupted
from millstream.streams.node import Node
from millstream.streams.precedence import see


def watch(node: Node, callback: Callable[[], object], *, or_dropped: bool = False) -> None:
    """Call `callback` once, soon after the task's end. It must not raise."""
    if node.callbacks is None:
        node.callbacks = {}
    node.callbacks[callback] = or_dropped
    # A worker sets `done` and then looks for callbacks, so at least one of us sees the other.
    if node.done or (or_dropped and node.dropped):
        node.lane.core.bridge.post(fire, node)


def fire(node: Node) -> None:
    """Call the callbacks that are due."""
    callbacks = node.callbacks
    if not callbacks:
        return
    if node.done:
        node.callbacks = None
        due = list(callbacks)
    else:
        due = [each for each, or_dropped in callbacks.items() if or_dropped and node.dropped]
        for callback in due:
            del callbacks[callback]
    for callback in due:
        callback()


@uninterrupted
async def until(node: Node, *, or_dropped: bool = False, shield: bool = False) -> None:
    """Wait for a task's end, and for the callbacks of it and of the tasks before it."""
    core = node.lane.core
    # Finding the running loop would show, beside a cheap kernel.
    bridge = core.bridge if node.done and core.thread is not None else current_bridge()
    if node.done or (or_dropped and node.dropped):
        if not shield:
            await bridge.checkpoint()
    elif core.stranded or core.bridge is not bridge:
        core.check_open()
        raise UsageError(f"{node} can be awaited only in the event loop of its device.")
    else:
        await _sleep(node, bridge, or_dropped, shield)
    if bridge.inbox:
        bridge.drain()
    if node.callbacks:
        fire(node)
    if core.races is not None or node.lane.waits is not None:
        observe(node)


async def _sleep(node: Node, bridge: Bridge, or_dropped: bool, shield: bool) -> None:
    flag = bridge.task_flag()
    wake = flag.set
    waiter = None if shield else ambient.current().running
    if waiter is not None:
        deadlock.begin_wait(waiter, node)
    watch(node, wake, or_dropped=or_dropped)
    try:
        await (bridge.wait_shielded(flag) if shield else flag.wait())
    finally:
        if node.callbacks:
            node.callbacks.pop(wake, None)
        if waiter is not None:
            deadlock.end_wait(waiter, node)


def worth_waiting_for(cancelled: Sequence[Node], error: BaseException) -> bool:
    """Whether a scope that `error` has left is to wait for these. A second Ctrl-C says no."""
    presses = current_bridge().interruptions(error)
    if presses == 1:
        works = ((node, node.work) for node in cancelled)
        if on_threads := [node for node, work in works if work is not None and not work.suspended]:
            logger.warning(
                "Interrupted. Waiting for %s%s to return. Press Ctrl-C again to stop waiting.",
                on_threads[0],
                f" and {len(on_threads) - 1} more" if len(on_threads) > 1 else "",
            )
    return presses < 2


def observe(node: Node) -> None:
    """The host has seen that the task is over, which orders all that it submits from now on."""
    lane = node.lane
    races = lane.core.races
    if node.dropped:
        if races is not None:
            races.excuse(node)
    elif (races is not None or lane.waits is not None) and node.done:
        see(lane, node.id)
