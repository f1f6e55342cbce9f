"""Making a blocking call of the library's own, while the event loop goes on."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from millstream.base import threads
from millstream.streams.loop.bridge import Bridge

T = TypeVar("T")


async def in_thread(bridge: Bridge, function: Callable[[], T], *, shield: bool = False) -> T:
    """On a thread of its own. If this is cancelled, that is left to end by itself."""
    over, outcome = bridge.flag(), Future[T]()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        bridge.post(over.set)

    run = contextvars.Context().run
    try:
        threads.start(
            thread := threading.Thread(None, run, "millstream-wait", (call,), daemon=True)
        )
    except RuntimeError:  # The system allows no more threads.
        return function()
    await (bridge.wait_shielded(over) if shield else over.wait())
    thread.join()
    return outcome.result()
