"""Memory lent to code that may outlast its task, if the task's scope abandons it."""

from collections.abc import Sequence

from millstream.base.errors import TaskCancelled
from millstream.base.sites import Site, where
from millstream.memory.core import Region
from millstream.memory.history import marks
from millstream.streams.engine.core import Node
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.failure import Failure


class Loan:
    """Until `end`, the pool treats the memory as in use, even for the task's own stream."""

    def __init__(self, engine: Engine, site: Site, regions: Sequence[Region]) -> None:
        self._engine = engine
        self._hold = engine.hold(site)
        self._regions = regions
        self._ban: Failure | None = None

    def bind(self, node: Node) -> None:
        """Its task has been submitted."""
        self._engine.tie(self._hold, node)
        for region in self._regions:
            region.allocation().hold(self._hold)

    def abandon(self, node: Node) -> None:
        """The task ends now, so later writers no longer wait for it. They are refused instead."""
        if self._ban is None:
            self._ban = Failure(
                TaskCancelled(
                    f"{node}, submitted at {where(node.site)}, was abandoned and may still be "
                    "using these bytes. They can be written again once it has reported its end."
                )
            )
            marks.ban(self._regions, self._ban)
            if self._hold.done:
                self.end()

    def end(self) -> None:
        """From any thread, any number of times."""
        self._engine.resolve(self._hold)
        if self._ban is not None:
            marks.lift(self._regions, self._ban)
