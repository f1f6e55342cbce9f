"""What simulated devices run in: a clock, and whoever decides which step comes next."""

import abc
import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import Literal, TypeAlias

import attrs

from millstream.base.sites import Site
from millstream.scheduler.backends.simulator.costs import Cost, CostInfo, nanoseconds
from millstream.scheduler.backends.simulator.shapes import ShapesAllocator
from millstream.streams.engine.core import Node
from millstream.streams.engine.engine import Engine
from millstream.streams.loop.bridge import Bridge

Phase: TypeAlias = Literal["issue", "complete", "start", "run", "end"]
"""A kernel or copy is issued and then completes. Any other task starts, runs and ends."""

Fault: TypeAlias = Literal["fail", "cancel", "memory", "die", "disconnect"]


@attrs.define(eq=False)
class Move:
    """One indivisible piece of a task's progress, which may happen from now on."""

    phase: Phase
    node: Node
    action: Callable[[Node], None]


class World(abc.ABC):
    cost: Cost | None = None  # Without one, tasks take no set time.
    shapes: ShapesAllocator | None = None  # All devices' memory, if they are to hold no values.
    workers: int | None = None  # How many each device has, if its tasks are to compete for them.
    like_cpu = False  # Whether a "cpu" device chooses as the real one does, or acts as a GPU.

    def __init__(self) -> None:
        self._chores: deque[Callable[[], object]] = deque()

    @abc.abstractmethod
    def now(self) -> int:
        """The time in nanoseconds."""

    @abc.abstractmethod
    def offer(self, move: Move, delay: int) -> None:
        """Have the move made, `delay` nanoseconds from now."""

    @abc.abstractmethod
    def rouse(self) -> None:
        """There is a chore to do. From any thread."""

    def duration(self, node: Node, group_size: int = 1, payload: int = 0) -> int:
        if self.cost is None:
            return 0
        return nanoseconds(self.cost, CostInfo.of(node, group_size, payload))

    def soon(self, chore: Callable[[], object]) -> None:
        """Do bookkeeping, which takes no time and is no choice, before the next move."""
        self._chores.append(chore)
        self.rouse()

    def do_chores(self) -> None:
        chores = self._chores
        while chores:
            chores.popleft()()

    # What a test harness may hook into.

    def opened(self, engine: Engine) -> None:  # noqa: B027
        """A device has joined."""

    def fault(self, node: Node) -> BaseException | None:
        """An error for this task to fail with, in place of running."""
        return None

    def strikes(self, kind: Fault, what: str) -> bool:
        """Whether a fault of that kind strikes at this chance. `what` is for the report."""
        return False

    def dealt(self, error: BaseException) -> None:  # noqa: B027
        """The program gets this error because a fault has struck."""

    def allocating(self, site: Site) -> None:  # noqa: B027
        """A buffer is about to get memory. May raise OutOfMemoryError."""


class Agenda:
    """Moves by when they are due, then by their streams' priority, then as they came."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, int, Move]] = []
        self._arrivals = itertools.count()

    def add(self, move: Move, due: int) -> None:
        heapq.heappush(self._heap, (due, move.node.priority, next(self._arrivals), move))

    def next_due(self) -> int | None:
        return self._heap[0][0] if self._heap else None

    def make_next(self) -> None:
        move = heapq.heappop(self._heap)[3]
        move.action(move.node)


_LONGEST_TURN = 256


class Guest(World):
    """Takes turns on an ordinary event loop. Its clock leaps ahead, and never makes anyone wait."""

    def __init__(self, bridge: Bridge, cost: Cost) -> None:
        super().__init__()
        self.cost = cost
        self._bridge = bridge
        self._agenda = Agenda()
        self._now = 0
        self._posted = False
        # Turns begin short, so that the program can see tasks between their moves, and lengthen
        # while work lasts, since a trip through the loop costs far more than a move.
        self._turn_length = 1

    def now(self) -> int:
        return self._now

    def offer(self, move: Move, delay: int) -> None:
        self._agenda.add(move, self._now + delay)

    def rouse(self) -> None:
        if not self._posted:
            self._posted = True
            self._bridge.post(self._take_turn)

    def _take_turn(self) -> None:
        try:
            self.do_chores()
            for _ in range(self._turn_length):
                if (due := self._agenda.next_due()) is None:
                    break
                self._now = due
                self._agenda.make_next()
                self.do_chores()
        finally:
            self._posted = False  # Before looking: another thread appends, and then reads this.
            if self._chores or self._agenda.next_due() is not None:
                self._turn_length = min(2 * self._turn_length, _LONGEST_TURN)
                self.rouse()
            else:
                self._turn_length = 1
