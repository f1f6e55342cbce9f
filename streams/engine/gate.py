"""A limit on how many tasks run at once."""

from collections import OrderedDict

from millstream.base.locks import Lock
from millstream.streams.engine.node import Node


class Gate:
    """Tasks that wait at it hold no worker. Devices may share it, so it has its own lock."""

    __slots__ = ("_lock", "_waiting", "capacity", "holders")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.holders: set[Node] = set()
        self._waiting: OrderedDict[Node, None] = OrderedDict()
        self._lock = Lock()

    def enter(self, node: Node) -> bool:
        """Take a place, or else join the line."""
        return self._lock.call(self._enter, node)

    def leave(self, node: Node) -> Node | None:
        """Returns the task that gets its place. A second call completes one that was cut short."""
        return self._lock.call(self._leave, node)

    def _enter(self, node: Node) -> bool:
        if node in self.holders:
            return True
        if len(self.holders) < self.capacity:
            self._waiting.pop(node, None)
            self.holders.add(node)
            return True
        self._waiting[node] = None
        return False

    def _leave(self, node: Node) -> Node | None:
        self.holders.discard(node)
        self._waiting.pop(node, None)
        if not self._waiting or len(self.holders) >= self.capacity:
            return None
        heir = self._waiting.popitem(last=False)[0]
        self.holders.add(heir)
        return heir
