"""What becomes of a task that has begun, and of the bytes that it writes."""

from typing import TYPE_CHECKING

from millstream.memory import marks
from millstream.streams.failure import Failure, inherited, shed_frames, summary
from millstream.streams.node import Node
from millstream.streams.work import PENDING, Work
from millstream.tracing.records import Detail, State

if TYPE_CHECKING:
    from millstream.streams.core import Core


def perform(core: "Core", node: Node, work: Work) -> bool:
    """Run the work, unless it was dropped or reads a failure. Returns whether it is PENDING."""
    if node.dropped:
        assert work.failure is not None
        fail(core, node, work, work.failure, "cancelled")
        return False
    if (core.troubled or work.inputs) and (failure := core.fault or inherited(work)):
        work.forgo(node, failure)
        fail(core, node, work, failure, "skipped")
        return False
    try:
        if core.asynchronous:
            result = core.executor.run(node)
        elif work.context is None:
            result = work.run(node)
        else:
            result = work.context.run(work.run, node)
    except BaseException as error:
        conclude(core, node, work, None, error)
        return False
    if result is PENDING:
        return True
    if core.troubled:
        conclude(core, node, work, result, None)
    else:
        work.result = result
        node.state = "ok"
    return False


def conclude(
    core: "Core", node: Node, work: Work, result: object, error: BaseException | None
) -> None:
    if error is not None:
        if work.cheap and work.failure is None and not core.debug:
            shed_frames(error)
        failure = work.failure or Failure.of(error, node)  # A replay takes over an inner one.
        fail(core, node, work, failure, "cancelled" if failure.excused else "failed")
        return
    for region in work.writes:
        if region.marks:
            marks.overwrite(region)
    work.result = result
    node.state = "ok"


def fail(core: "Core", node: Node, work: Work, failure: Failure, state: State) -> None:
    core.troubled = True
    for region in work.writes:
        marks.overwrite(region, failure)
    work.failure = failure
    node.state = state
    if node.is_marker:
        return
    core.endings[state] += work.is_task
    if node.submitted is not None:
        node.detail = node.detail or Detail()
        node.detail.error = summary(failure.error)
    core.report(failure, node)
