"""Awaiting PyTorch's own events and streams."""

import time
from typing import Any

import trio

from millstream.base.errors import DeviceError, DTypeError
from millstream.streams.loop.current import current_bridge

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 1e-2


async def wait_for(target: object) -> None:
    """Wait for an event of PyTorch's, or for all that a stream of PyTorch's holds now.

    It needs no open device, and can be cancelled.
    """
    is_stream = hasattr(target, "record_event")
    if isinstance(target, type) or not (is_stream or hasattr(target, "query")):
        raise DTypeError(
            f"wait_for() takes a PyTorch event or stream, not {target!r}. For millstream's own, "
            "use `await event` or `await stream.synchronize()`."
        )
    try:
        await (_stream(target) if is_stream else _event(target))
    except RuntimeError as error:
        raise DeviceError(f"Can't wait for {target!r}: {error}") from error


async def _stream(stream: object) -> None:
    from millstream.scheduler.backends.pytorch import drivers

    bridge = current_bridge()
    driver = drivers.driver_of(stream.device) if hasattr(stream, "device") else None
    if driver is None:  # It is the CPU's, which never holds anything.
        await bridge.checkpoint()
        return
    # By way of the current stream, which is of the class that the driver's events expect.
    with driver.using(stream):
        event = driver.record(driver.current_stream())
    flag = bridge.flag()

    def sleep() -> None:
        driver.attach_thread()
        event.synchronize()

    # Trio's cache of threads needs no trio loop.
    trio.lowlevel.start_thread_soon(sleep, lambda outcome: bridge.post(flag.set), "millstream-wait")
    await flag.wait()
    event.query()  # Raises if the device has faulted.


async def _event(event: Any) -> None:
    """It asks, ever less often. A thread would spin, unless the event had been made `blocking`."""
    bridge, start = current_bridge(), time.monotonic()
    await bridge.checkpoint()
    while not event.query():
        pause = (time.monotonic() - start) / 16
        await bridge.sleep(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))
