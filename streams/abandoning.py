"""Giving up on a task whose outcome nobody can ask for any more."""

from millstream.base.log import log_error
from millstream.streams.engine.node import FAILED
from millstream.streams.scope import RootScope
from millstream.streams.task import Task


def abandon(task: Task) -> None:
    """Cancel it. If it fails all the same, that is for its scope, `on_error` or else the log."""
    task.cancel()
    owner, failure = task._node.owner, task._outcome.failure
    is_settled = task._node.dropped or (failure is not None and failure.settled)
    if isinstance(owner, RootScope) and owner.id and owner.hook is None and not is_settled:
        task.add_done_callback(_log_failure)


def _log_failure(task: Task) -> None:
    failure = task._outcome.failure
    # If it was only skipped, the failure is another task's, which may yet be awaited.
    if task._node.state is FAILED and failure is not None and not failure.settled:
        error = failure.retrieve()
        if not failure.logged:
            failure.logged = True
            log_error("A task failed after the call that awaited it was cancelled.", error=error)
