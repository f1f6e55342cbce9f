"""Tasks that keep a device from closing: saying which they are, and ceasing to wait for them."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

from millstream.base import threads
from millstream.base.contexts import bracket
from millstream.base.log import logger
from millstream.streams.checks import deadlock
from millstream.streams.engine.core import Node
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.work import DROPPED, QUEUED
from millstream.streams.scope import RootScope

FIRST_REMINDER = 3.0
"""The seconds after which a close logs what it waits for. Each later pause is four times longer."""

_GRACE = 0.25  # The seconds that cancelled tasks get to end, which is all that a kill needs.
_MOST_NAMED = 10


@bracket
def reminders(engine: Engine) -> Iterator[None]:
    """They come from a thread, since a timer of the loop's would make a test's clock jump."""
    over = threading.Event()
    thread = threading.Thread(target=_remind, args=(engine, over), name="millstream-close")
    thread.daemon = True
    if engine.executor.has_threads and engine.busy_lanes():
        with contextlib.suppress(RuntimeError):  # The system allows no more threads.
            threads.start(thread)
    yield
    over.set()
    if thread.is_alive():
        thread.join()


def _remind(engine: Engine, over: threading.Event) -> None:
    waited, pause = 0.0, FIRST_REMINDER
    while not over.wait(pause) and engine.is_open:
        waited, pause = waited + pause, 4 * pause
        if started := _started(engine):
            logger.warning(
                "Closing the device has waited %g s, for:\n%s\naclose(timeout=...) limits that.",
                waited,
                _names(started),
            )


async def cancel_after(timeout: float, root: RootScope, engine: Engine) -> str | None:
    """Wait for all tasks, or else cancel them and return what to tell the caller."""
    if await _ends_within(timeout, root, engine) or not engine.counts()[1]:
        return None
    started, count = _started(engine), engine.counts()[1]
    root.cancel()
    await _ends_within(_GRACE, root, engine)
    lines = [f"The device did not close within {timeout:g} s. Tasks now cancelled: {count}."]
    if ended := [node for node in started if node.done]:
        lines += ["These were stopped:", _names(ended)]
    if stuck := [node for node in started if not node.done]:
        lines += ["These still run, and are left behind:", _names(stuck)]
        lines.append('Poll ms.cancel_requested() in them, or use a queue with executor="process".')
    return "\n".join(lines)


async def _ends_within(timeout: float, root: RootScope, engine: Engine) -> bool:
    bridge = engine.bridge
    over = bridge.flag()
    stop = bridge.spawn(root.wait, contextvars.Context(), lambda *outcome: over.set())
    try:
        await bridge.wait_at_most(over, timeout)
        return over.is_set()
    finally:
        stop()


def _started(engine: Engine) -> list[Node]:
    return [
        node
        for node in engine.heads()
        if node.state not in (QUEUED, DROPPED) and not node.is_marker
    ]


def _names(nodes: list[Node]) -> str:
    lines = [f"  {deadlock.name(node)}" for node in nodes[:_MOST_NAMED]]
    if len(nodes) > _MOST_NAMED:
        lines.append(f"  and {len(nodes) - _MOST_NAMED} more")
    return "\n".join(lines)
