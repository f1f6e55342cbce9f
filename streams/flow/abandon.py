"""Giving up on a task whose outcome nobody can ask for any more."""

from millstream.streams.scope import RootScope
from millstream.streams.task import Task


def abandon(task: Task) -> None:
    """Cancel it. If it fails all the same, that is for its scope, `on_error` or else the log."""
    task.cancel()
    disown(task)


def disown(task: Task) -> None:
    node = task.node
    if isinstance(node.owner, RootScope) and not node.dropped:
        node.owner.disown(node)
        # Only now: a task sets its failure and then reports it, so one of the two sees the other.
        if (failure := task.outcome.failure) is not None:
            node.owner.log_if_disowned(failure, node)
