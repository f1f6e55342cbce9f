"""`simulate`: one run in virtual time, in which each task takes what a cost model says."""

import math
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import attrs

from millstream.base.errors import UsageError
from millstream.base.options import at_least
from millstream.scheduler.backends.simulator.costs import Cost, CostModel
from millstream.scheduler.backends.simulator.shapes import ShapesAllocator
from millstream.scheduler.backends.simulator.world import Agenda, Move
from millstream.streams.engine.core import Node
from millstream.testing.loops.protocol import Delay, LoopName, Turn
from millstream.testing.run.stage import Stage, check_loop, check_program, off_loop
from millstream.tracing.trace import Trace, recording

T = TypeVar("T")

_MOST_BATCHES = 1000  # With nothing else happening. The tasks must be polling for time to pass.


@attrs.frozen
class Simulation(Generic[T]):
    """What `simulate` returns."""

    result: T
    elapsed: float
    """The virtual seconds until the program returned."""
    trace: Trace


def simulate(
    program: Callable[[], Awaitable[T]],
    *,
    cost: Cost | None = None,
    shapes_only: bool = False,
    workers: int | None = None,
    loop: LoopName = "trio",
) -> Simulation[T]:
    """Run an async function once, in virtual time. Raises what it raises.

    Args:
        cost: The seconds that a task takes, given its `CostInfo`. By default, `CostModel()`.
        shapes_only: Hold no values and compute none, so that any size fits. Buffers read as zeros.
        workers: How many of a device's functions and kernels can run at once. By default, all.
        loop: The event loop that the program is written for: "trio" or "asyncio".
    """
    __tracebackhide__ = True
    check_program(program)
    if not (cost is None or callable(cost)):
        raise UsageError(f"cost must be a function from a CostInfo to seconds, not {cost!r}.")
    stage = _Timed(check_loop(loop), CostModel() if cost is None else cost, shapes_only)
    stage.workers = None if workers is None else at_least(1, "workers", workers)
    with recording() as recorded:
        off_loop(lambda: stage.perform(program))
    if stage.error is not None:
        raise stage.error
    return Simulation(stage.result, stage.elapsed, recorded)


class _Timed(Stage):
    """Within an instant, devices go first, then callbacks, then async tasks, oldest first."""

    def __init__(self, loop: LoopName, cost: Cost, shapes_only: bool) -> None:
        super().__init__(loop)
        self.cost = cost
        self.shapes = ShapesAllocator() if shapes_only else None
        self.elapsed = 0.0
        self._now = 0  # Sums of whole nanoseconds are exact, as those of floats aren't.
        self._agenda = Agenda()
        self._batch: list[tuple[int, Turn]] = []
        self._next_batch: list[tuple[int, Turn]] = []
        self._quiet_batches = 0

    def now(self) -> int:
        return self._now

    def advance_to(self, seconds: float) -> None:
        super().advance_to(seconds)
        self._now = max(self._now, round(seconds * 1e9))

    def returned(self) -> None:
        self.elapsed = self._now / 1e9

    def duration(self, node: Node, group_size: int = 1, payload: int = 0) -> int:
        try:
            return super().duration(node, group_size, payload)
        except Exception as error:  # The task must go on all the same, for its device to close.
            self.stop(error)
            return 0

    def offer(self, move: Move, delay: int) -> None:
        self._agenda.add(move, self._now + delay)

    def add_callbacks(self, call: Callable[[], None]) -> None:
        call()

    def add_task(self, turn: Turn) -> None:
        self._next_batch.append((self.loop.number(turn), turn))

    def add_delay(self, delay: Delay) -> None:
        self.soon(delay.end)

    def has_steps(self) -> bool:
        return bool(self._batch or self._next_batch) or self._agenda.next_due() is not None

    def take_steps(self) -> Turn | None:
        while True:
            self.do_chores()
            due = self._agenda.next_due()
            if due is not None and due <= self._now:
                self._quiet_batches = 0
                self._agenda.make_next()
            elif self._batch:
                return self._batch.pop()[1]
            elif self._next_batch and self._quiet_batches < _MOST_BATCHES:
                self._quiet_batches += self.loop.opens_round
                self._batch, self._next_batch = sorted(self._next_batch, reverse=True), []
            elif not self._pass_time(due):
                return None

    def _pass_time(self, due: int | None) -> bool:
        """Returns whether that has reached a device's move, and not one of the loop's deadlines."""
        self._quiet_batches = 0
        deadline = self.loop.next_deadline()
        if due is not None and (deadline == math.inf or due <= round(deadline * 1e9)):
            self._now, self.seconds = due, max(self.seconds, due / 1e9)
            return True
        if deadline < math.inf and (due is not None or self._next_batch):
            self.advance_to(max(deadline, self.seconds))
        return False
