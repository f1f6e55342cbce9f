"""Awaits inside a task, which can hold that task up and so close a cycle."""

from millstream.streams.checks.deadlock import Await
from millstream.streams.engine.core import Node, current_body


class TaskBody:
    """The async function or the block of a borrow that a task is running, from here on."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._body = node.engine.bridge.body()

    def awaiting(self, target: Node) -> Await | None:
        # A function that runs an event loop of its own has its submitter's context, not its loop.
        if self._node.done or not self._node.engine.is_home():
            return None
        tie = self._body.tie()
        return None if tie is None else Await(self._node, target, tie)


def awaiting(target: Node) -> Await | None:
    """The caller's wait for `target`, if that can hold up a task. Raises if it could never end."""
    body = current_body.get()
    return None if body is None else body.awaiting(target)
