"""A simulated device's workers, for when its tasks are to compete for them."""

import heapq
import itertools

from millstream.scheduler.backends.simulator.world import Move, World
from millstream.streams.engine.core import Node
from millstream.streams.engine.work import Kind, Placement


class Workers:
    """As on threads, a free worker goes to the best priority, and then to the longest wait."""

    def __init__(self, world: World, count: int) -> None:
        self._world = world
        self._count = count
        self._working: set[Node] = set()
        self._line: list[tuple[int, int, int, Move]] = []  # A heap.
        self._tickets: dict[Node, int] = {}  # Kept by a task that is called up and then beaten.
        self._arrivals = itertools.count()

    def take(self, start: Move) -> bool:
        """Whether the task can start now. If not, the move is offered again when it may."""
        node = start.node
        if not _needs_one(node):
            return True
        if len(self._working) < self._count:
            self._working.add(node)
            return True
        ticket = self._tickets.setdefault(node, next(self._arrivals))
        heapq.heappush(self._line, (node.priority, ticket, next(self._arrivals), start))
        return False

    def release(self, node: Node) -> None:
        """The task has run, or has turned out not to."""
        self._working.discard(node)
        self._tickets.pop(node, None)
        self.call_next()

    def call_next(self) -> None:
        if self._line and len(self._working) < self._count:
            self._world.offer(heapq.heappop(self._line)[-1], 0)


def _needs_one(node: Node) -> bool:
    is_small_copy = node.kind is Kind.COPY and node.placement is Placement.SPOT
    return not (node.placement is Placement.LOOP or is_small_copy or node.dropped)
