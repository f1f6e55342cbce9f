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
        entered: bool = self._lock.apply(_enter, (self, node))
        return entered

    def leave(self, node: Node) -> Node | None:
        """Returns the task that gets its place. A second call completes one that was cut short."""
        heir: Node | None = self._lock.apply(_leave, (self, node))
        return heir


def _enter(gate: Gate, node: Node) -> bool:
    if node in gate.holders or node.done:  # A lane woken twice may come here after its task.
        return True
    if len(gate.holders) < gate.capacity:
        gate._waiting.pop(node, None)
        gate.holders.add(node)
        return True
    gate._waiting[node] = None
    return False


def _leave(gate: Gate, node: Node) -> Node | None:
    if node in gate.holders:
        gate.holders.remove(node)
    else:
        gate._waiting.pop(node, None)
    if not gate._waiting or len(gate.holders) >= gate.capacity:
        return None
    heir = gate._waiting.popitem(False)[0]
    gate.holders.add(heir)
    return heir
