"""Notices the calls by which a program can tell how far a device's tasks have come.

Waiting for a task tells it nothing, but asking whether one is done does. These calls are found by
the interpreter's profile hook, and only during an exhaustive search, so a real run pays nothing.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from millstream.memory.buffer import Buffer
from millstream.memory.core import Storage
from millstream.scheduler.device import Device
from millstream.scheduler.ranks import Crew
from millstream.streams.engine.core import Node
from millstream.streams.loop.threadsafe import Entrance
from millstream.streams.scope import Scope
from millstream.streams.stream import Stream
from millstream.streams.task import Event, Task


def _codes(*functions: Any) -> set[int]:
    """By id, since the hash of a code object is slow."""
    return {id(getattr(function, "fget", function).__code__) for function in functions}


_OF_ONE_TASK = _codes(Event.done, Task.cancelled)
_OF_ALL_TASKS = _codes(
    *(Task.cancel, Scope.cancel, Crew.cancel, Device.statistics, Device.describe, Device.trim),
    *(Event.__repr__, Task.__repr__, Stream.__repr__),
)
_OF_A_SHAPE = _codes(
    *(Buffer.shape, Buffer.dtype, Buffer.ndim, Buffer.size, Buffer.nbytes, Buffer.__repr__)
)
_HOOKS = _codes(Event.add_done_callback, Entrance.submit)
_WRAP = _codes(Device.wrap)
_ALL = _OF_ONE_TASK | _OF_ALL_TASKS | _OF_A_SHAPE | _HOOKS | _WRAP


class Probes:
    """What one run's code has done between `start` and `stop`."""

    def __init__(self) -> None:
        self.asked_of: list[Node] = []
        self.saw_all = False
        self.has_hooks = False  # Whether the loop's callbacks run its code, from now on.
        self.wrapped: dict[Storage, Any] = {}  # Memory that it can reach by itself, as arrays.
        self._outer: Callable[..., object] | None = None
        self._contents: list[int] = []

    def start(self) -> None:
        self.asked_of, self.saw_all = [], False
        self._contents = self._digest()
        self._outer = sys.getprofile()
        sys.setprofile(self._notice)

    def stop(self) -> None:
        sys.setprofile(self._outer)
        if self._digest()[: len(self._contents)] != self._contents:
            self.saw_all = True  # Any kernel might read what it has written.

    def _digest(self) -> list[int]:
        return [hash(array.tobytes()) for array in self.wrapped.values()]

    def _notice(self, frame: FrameType, event: str, result: Any) -> None:
        code = id(frame.f_code)
        if code not in _ALL:
            return
        if code in _WRAP:
            if event == "return" and result is not None:
                self.wrapped[result.region.allocation()] = result.array
        elif event != "call":
            pass
        elif code in _OF_ONE_TASK:
            self.asked_of.append(frame.f_locals["self"].node)
        elif code in _HOOKS:
            self.has_hooks = True
        elif code in _OF_ALL_TASKS or frame.f_locals["self"].pending is not None:
            self.saw_all = True
