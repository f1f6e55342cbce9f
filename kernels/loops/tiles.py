"""Running elementwise work in tiles, across the free workers."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import Shape
from millstream.memory.views import broadcast
from millstream.streams.engine import helpers
from millstream.streams.engine.core import Node
from millstream.streams.engine.failure import cancelled

SHARED_BYTES = 8 << 20
"""For one op on less, waking a worker and moving the data to its core cost what they gain."""

_JOB_NS = 250_000  # A thread takes the GIL between jobs, and sees whether it is wanted elsewhere.

# These keep up with the cache. The other ops compute for many times as long.
_STREAMING = frozenset(
    {
        *("absolute", "add", "astype", "clip", "copy", "copyto", "divide", "equal", "greater"),
        *("greater_equal", "less", "less_equal", "maximum", "minimum", "multiply", "negative"),
        *("not_equal", "relu", "sqrt", "square", "subtract", "bitwise_and", "bitwise_or"),
    }
)


class Tiled(Protocol):
    """A `Routine` that has been cut, or `Calls`."""

    @property
    def tiles(self) -> int: ...
    @property
    def nanoseconds(self) -> float: ...
    def run_tiles(self, origins: Any, node: Node, start: int, stop: int) -> list[tuple[int, int]]:
        """Returns the floating-point errors that are yet to be reported, by the loop's number."""

    def report(self, number: int, errors: int) -> None: ...


def weight(name: str) -> int:
    """A guess at an op's time, as the bytes that a copy could move in it, for each of its own."""
    return 1 if name in _STREAMING else 8


def run(
    work: Tiled, origins: object, node: Node, threads: int, then: Callable[[], object] | None = None
) -> object:
    """From a task's `run`. If this returns PENDING, a helper will end the task, after `then`."""
    count = work.tiles
    jobs = 1 if threads == 1 else int(min(count, max(4 * threads, work.nanoseconds / _JOB_NS)))
    found: list[tuple[int, int]] = []

    def job(number: int) -> None:
        start, stop = count * number // jobs, count * (number + 1) // jobs
        found.extend(work.run_tiles(origins, node, start, stop))
        if node.cancel_requested:
            raise cancelled(node)

    def report() -> None:
        """Once for each loop, as if it had run on the whole."""
        errors: dict[int, int] = {}
        for number, some in sorted(found):
            errors[number] = errors.get(number, 0) | some
        for number, every in errors.items():
            work.report(number, every)

    def finish() -> object:
        report()
        return then and then()

    pending = helpers.share(node, jobs, job, threads=threads, then=finish)
    if pending is None:
        report()
    return pending


def align(layouts: Sequence[Layout], shape: Shape) -> list[Layout]:
    """The layouts broadcast to `shape`, with as few axes as they can all be walked by.

    The axes come in the order that they have in the memory of the last that repeats no element.
    """
    columns = [broadcast(layout, shape)[0].strides for layout in layouts]
    axes = [each for each in zip(shape, *columns, strict=True) if each[0] > 1]
    full = [at for at, each in enumerate(layouts, 1) if each.shape == shape and not each.repeats]
    if full:
        axes.sort(key=lambda axis: -abs(axis[full[-1]]))
    fewer: list[tuple[int, ...]] = []
    for length, *strides in axes:
        follows = fewer and fewer[-1][1:] == tuple(stride * length for stride in strides)
        fewer.append((length * fewer.pop()[0] if follows else length, *strides))
    lengths, *every = zip(*fewer, strict=True)
    return [layout_of(lengths, old.dtype, new) for old, new in zip(layouts, every, strict=True)]
