"""How a failure travels: by the bytes that its task would have written, and by its result."""

from collections.abc import Sequence

from millstream.memory.core import Region
from millstream.memory.history import marks
from millstream.streams.engine.core import Node
from millstream.streams.engine.failure import Failure


def inherited(node: Node) -> Failure | None:
    """The failure that keeps a task from running, if there is one."""
    inputs, reads, writes = node.needs()
    if node.lane.fork is not None:  # The replay as a whole answers for the bytes.
        inputs, reads, writes = node.lane.fork.needs(node), (), ()
    for source in inputs:
        if source.failure is not None:
            return source.failure
    for regions, writing in ((reads, False), (writes, True)):
        for region in regions:
            if region.marks and (cause := marks.find(region, writing=writing)):
                assert isinstance(cause, Failure)
                return cause
    return None


def overwrite(writes: Sequence[Region], failure: Failure | None) -> None:
    """These bytes now bear `failure`, or are good if that is None."""
    for region in writes:
        if failure is not None or region.marks:
            marks.overwrite(region, failure)
