"""How long a simulated task takes."""

import math
import numbers
from collections.abc import Callable
from typing import Self, TypeAlias

import attrs

from millstream.base.errors import UsageError
from millstream.memory.layout import Layout
from millstream.scheduler.backends.simulator.measurements import Measurements
from millstream.streams.engine.core import Node
from millstream.streams.engine.work import Kind, Placement
from millstream.tracing.trace import Trace


@attrs.frozen
class CostInfo:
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
    payload: int = 0
    """The bytes of a collective's input or of its result, whichever is larger."""
    is_async: bool = False
    """Whether it is an async function, which takes its cost and then whatever it awaits."""

    @classmethod
    def of(cls, node: Node, group_size: int = 1, payload: int = 0) -> "CostInfo":
        label, track = node.label, node.track
        shapes = tuple(each.shape for each in label.shapes if isinstance(each, Layout))
        return cls(
            label.name,
            track.name,
            label.nbytes,
            category=label.category,
            shapes=shapes,
            rank=track.origin.rank,
            group_size=group_size,
            payload=payload,
            is_async=node.kind is Kind.FUNCTION and node.placement is Placement.LOOP,
        )


Cost: TypeAlias = Callable[[CostInfo], float]


def nanoseconds(cost: Cost, info: CostInfo) -> int:
    seconds: object = cost(info)
    if not (isinstance(seconds, numbers.Real) and 0 <= float(seconds) < math.inf):
        raise UsageError(
            f"cost() must return a finite number of seconds, zero or more, but for {info.name!r} "
            f"on stream {info.stream!r} it returned {seconds!r}."
        )
    return round(float(seconds) * 1e9)


@attrs.frozen(kw_only=True)
class CostModel:
    """The default cost model: a latency, and then bytes or arithmetic at a fixed rate.

    Collectives go round a ring. Times are in seconds, and rates are per second. The defaults are
    round figures for a data-centre GPU, and no measurement of one.
    """

    launch_latency: float = 5e-6
    memory_bandwidth: float = 1e12
    copy_bandwidth: float = 25e9
    """Between the host and the device."""
    flops: float = 1e14
    link_latency: float = 5e-6
    """Of each hop between ranks."""
    link_bandwidth: float = 50e9
    _measured: Measurements | None = attrs.field(default=None, repr=False)

    @classmethod
    def from_trace(cls, trace: Trace) -> Self:
        """The costs that a recorded run measured, by name and shapes.

        Other shapes are scaled from the nearest in size, and other names get the default's cost.
        """
        if not isinstance(trace, Trace):
            raise UsageError(
                f"from_trace() takes what ms.trace() or ms.load_trace(path) gives, not {trace!r}."
            )
        return cls(measured=Measurements(trace))

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self, filter=attrs.filters.exclude("_measured")).items():
            is_rate = not name.endswith("latency")
            if not (isinstance(value, int | float) and (value > 0 if is_rate else value >= 0)):
                least = "above 0" if is_rate else "of at least 0"
                raise UsageError(f"{name} must be a number {least}, not {value!r}.")

    def __call__(self, info: CostInfo) -> float:
        # What was measured of an async function is its awaits, which a simulation goes through.
        known = None if info.is_async else self._measured
        if known is not None and (measured := known.seconds(info.name, info.shapes)) is not None:
            return measured
        if info.category == "collective":
            hops, share = _ring(info.name, info.group_size)
            seconds = hops * self.link_latency + share * info.payload / self.link_bandwidth
        elif info.category == "copy":
            seconds = info.nbytes / self.copy_bandwidth
        else:
            seconds = max(info.nbytes / self.memory_bandwidth, _arithmetic(info) / self.flops)
        return self.launch_latency + seconds


def _ring(name: str, size: int) -> tuple[int, float]:
    """The hops that a collective takes, and the share of its payload that each rank sends."""
    hops = size - 1
    if name in ("all_reduce", "barrier"):
        return 2 * hops, 2 * hops / size
    if name in ("broadcast", "reduce", "send", "recv", "send_recv"):
        return hops, min(1, hops)
    return hops, hops / size


def _arithmetic(info: CostInfo) -> int:
    if info.name != "matmul" or len(info.shapes) != 3 or not info.shapes[0]:
        return 0
    left, _, product = info.shapes
    return 2 * left[-1] * math.prod(product)
