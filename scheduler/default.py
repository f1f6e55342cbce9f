"""Each event loop's own device, and the calls that use it with nothing to open or close."""

import asyncio
import functools
from typing import TYPE_CHECKING

import sniffio

from millstream.base.sites import caller
from millstream.scheduler.backends import blas
from millstream.scheduler.device import Device
from millstream.scheduler.open import open_device
from millstream.streams import ambient
from millstream.streams.loop.asyncio_bridge import AsyncioBridge
from millstream.streams.loop.current import current_bridge
from millstream.streams.queue import Queue
from millstream.streams.stream import run

if TYPE_CHECKING:
    from millstream.streams.calls.signatures import Run

_THREADS = 40  # As trio and anyio have.


class _Default:
    def __init__(self, key: object) -> None:
        self.device = device = open_device().make()
        device.engine.in_any_scope = True
        ambient.make_last_resort(device.context)
        device.lifetime.on_end = functools.partial(_defaults.pop, key, None)

    @functools.cached_property
    def threads(self) -> Queue:
        return self.device.queue("to_thread", concurrency=_THREADS)

    @functools.cached_property
    def processes(self) -> Queue:
        return self.device.queue("to_process", concurrency=blas.usable_cores(), executor="process")


_defaults: dict[object, _Default] = {}  # By asyncio's loop, or under trio by its bridge.


def _current() -> _Default:
    loop = asyncio._get_running_loop() if sniffio.thread_local.name is None else None
    if (found := _defaults.get(loop)) is not None:  # Finding the bridge would take longer.
        return found
    bridge = current_bridge()
    key = asyncio.get_running_loop() if isinstance(bridge, AsyncioBridge) else bridge
    if key not in _defaults:
        _defaults[key] = _Default(key)
    return _defaults[key]


def default_device() -> Device:
    """The running loop's own device. It opens on first use, and closes with the loop."""
    return _current().device


if TYPE_CHECKING:
    to_thread: Run
    to_process: Run
else:

    def to_thread(function, /, *args, **kwargs):
        """Await this to call a function on a thread: `run`, on a queue of the default device."""
        return run(_threads, function, args, kwargs, caller())

    def to_process(function, /, *args, **kwargs):
        """Await this to call a function in a worker process, which cancelling it stops."""
        return run(_processes, function, args, kwargs, caller())


def _threads() -> Queue:
    return _current().threads


def _processes() -> Queue:
    return _current().processes
