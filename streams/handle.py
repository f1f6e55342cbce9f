"""The fields of an event or a task, apart from the public classes so that they can be compiled."""

from typing import Any

from millstream.streams.engine.node import Node, Outcome


class Handle:
    __slots__ = ("__weakref__", "_node", "_out", "_outcome")

    _outcome: Outcome  # An event has none.

    def __init__(self, node: Node, outcome: Any = None, out: Any = None) -> None:
        self._node = node
        self._outcome = outcome
        self._out = out
