"""Giving up on a task whose outcome nobody can ask for any more."""

from millstream.base.log import log_error
from millstream.streams.engine.node import FAILED
from millstream.streams.scope import RootScope
from millstream.streams.task import Task


def abandon(task: Task) -> None:
    """Cancel it. If it fails all the same, that is for its scope, `on_error` or else the log."""
    task.cancel()
    failure = task._outcome.failure
    is_settled = task._node.dropped or (failure is not None and failure.settled)
    if _has_no_keeper(task) and not is_settled:
        task.add_done_callback(log_unclaimed)


def log_unclaimed(task: Task) -> None:
    """For a task that is done, and that nobody awaits any more."""
    failure = task._outcome.failure
    # If it was only skipped, the failure is another task's, which may yet be awaited.
    if failure is None or failure.settled or task._node.state is not FAILED:
        return
    if _has_no_keeper(task):
        error = failure.retrieve()
        if not failure.logged:
            failure.logged = True
            log_error("A task failed after the call that awaited it was cancelled.", error=error)


def _has_no_keeper(task: Task) -> bool:
    owner = task._node.owner
    return isinstance(owner, RootScope) and owner.id > 0 and owner.hook is None
