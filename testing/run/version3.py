"""How a device behaves while a schedule from before version 4 is replayed."""

from collections.abc import Sequence

from millstream.streams.engine.core import Node, Observer
from millstream.streams.remote.jobs import Job


class OldProcesses(Observer):
    """A process queue's call was a plain function then, which can't be cancelled once it runs."""

    def submitted(self, node: Node, earlier: Sequence[Node] | None, after: Sequence[Node]) -> None:
        if isinstance(node.work, Job):
            node.work.interrupt = lambda node, abandon: False  # type: ignore[method-assign]
