"""Awaits inside a task, which can hold that task up and so close a cycle."""

from contextvars import ContextVar

from millstream.streams.checks.deadlock import Await
from millstream.streams.engine.node import Node
from millstream.streams.loop.bridge import Body, Bridge, Flag

current_body: ContextVar[tuple[Node, Body] | None] = ContextVar("millstream body", default=None)
"""The async function or borrow whose block this code is in, or was started from."""

_FIRST_REVIEW, _LONGEST_REVIEW = 0.05, 1.0  # Seconds between looks at a doubtful await.


def awaiting(target: Node) -> Await | None:
    """The caller's wait for `target`, if that can hold up a task. Raises if it could never end."""
    inside = current_body.get()
    # A function that runs an event loop of its own has its submitter's context, but not its loop.
    if inside is None or inside[0].done or not inside[0].lane.engine.is_home():
        return None
    if (tie := inside[1].tie()) is None:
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
