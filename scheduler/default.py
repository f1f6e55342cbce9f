"""Each event loop's own device, and the calls that use it with nothing to open or close."""

import asyncio
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import sniffio

from millstream.base.native import with_site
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
_running_loop = asyncio._get_running_loop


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
    bridge = current_bridge()
    key = asyncio.get_running_loop() if isinstance(bridge, AsyncioBridge) else bridge
    if key not in _defaults:
        _defaults[key] = _Default(key)
    return _defaults[key]


def default_device() -> Device:
    """The running loop's own device. It opens on first use, and closes with the loop."""
    return _current().device


def _runner(name: str, doc: str, queue_of: Callable[[_Default], Queue]) -> "Run":
    def find() -> Queue:
        # Under asyncio, this is quicker than finding the bridge.
        found = _defaults.get(_running_loop()) if sniffio.thread_local.name is None else None
        return queue_of(found or _current())

    runner = with_site(functools.partial(run, find))
    runner.__module__, runner.__name__, runner.__qualname__ = __name__, name, name
    runner.__doc__ = doc
    return cast("Run", runner)


to_thread = _runner(
    "to_thread",
    "Await this to call a function on a thread: `run`, on a queue of the default device.",
    operator.attrgetter("threads"),
)
to_process = _runner(
    "to_process",
    "Await this to call a function in a worker process, which cancelling it stops.",
    operator.attrgetter("processes"),
)
