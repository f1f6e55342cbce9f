"""How long a simulated task takes."""

import math
import numbers
from collections.abc import Callable
from typing import TypeAlias

import attrs

from millstream.base.errors import UsageError
from millstream.memory.spec import Layout
from millstream.streams.node import Node


@attrs.frozen
class TaskInfo:
    """What a cost model is told of a task."""

    name: str
    """Its kernel's or function's."""
    stream: str
    """Its stream's name, which is "host" for `buffer.numpy()`."""
    nbytes: int
    """The size of its operands and outputs together."""
    category: str = "kernel"
    """One of "kernel", "function", "copy" and "collective"."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """Those of its operands and then of its outputs, as far as they are known."""
    rank: int | None = None
    group_size: int = 1
    """How many ranks take part, in a collective."""

    @classmethod
    def _of(cls, node: Node) -> "TaskInfo":
        label, track = node.label, node.track
        shapes = tuple(each.shape for each in label.shapes if isinstance(each, Layout))
        return cls(label.name, track.name, label.nbytes, label.category, shapes, track.origin.rank)


Cost: TypeAlias = Callable[[TaskInfo], float]


def nanoseconds(cost: Cost, info: TaskInfo) -> int:
    seconds: object = cost(info)
    if not (isinstance(seconds, numbers.Real) and 0 <= float(seconds) < math.inf):
        raise UsageError(
            f"cost() must return a finite number of seconds, zero or more, but for {info.name!r} "
            f"on stream {info.stream!r} it returned {seconds!r}."
        )
    return round(float(seconds) * 1e9)


@attrs.frozen(kw_only=True)
class CostModel:
    """The default cost model. Times are in seconds, and rates in bytes a second."""

    launch: float = 5e-6
    memory_bandwidth: float = 1e12
    copy_bandwidth: float = 25e9

    def __call__(self, info: TaskInfo) -> float:
        rate = self.copy_bandwidth if info.category == "copy" else self.memory_bandwidth
        return self.launch + info.nbytes / rate
