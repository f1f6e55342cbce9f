"""How a queue puts work on lanes."""

from collections.abc import Sequence

from millstream.base.sites import Site
from millstream.streams.context import BaseStream
from millstream.streams.engine.gate import Gate
from millstream.streams.engine.node import Node, Outcome
from millstream.streams.engine.roles import Executor, still_needed
from millstream.streams.engine.work import Work

_CROWD = 64


class BaseQueue(BaseStream):
    """Each task gets a lane of its own, and all of them pass one gate.

    The lane that it has as a stream holds only its waits, which every later task comes after.
    """

    def _limit_to(self, concurrency: int, executor: Executor | None) -> None:
        self._gate = Gate(concurrency)
        self._executor = executor  # For the tasks that pass the gate, unless it is the device's.
        self._waits: Sequence[Node] = ()
        self._nodes: list[Node] = []  # Its tasks, but for some that are over and forgotten.
        self._crowd = _CROWD
        self._heaviest = 0  # The most bytes that any of its tasks has had.
        self._reuse_lane = None

    def _enqueue(
        self, work: Work, site: Site, after: Sequence[Node], outcome: Outcome | None
    ) -> Node:
        if self._waits:
            after = (*self._waits, *after)
        # One that waits for other ranks takes no place: theirs might be behind it in their queues.
        node = self._submit_alone(work, site, after, outcome, not work.needs_peers())
        self._nodes.append(node)
        if node.nbytes > self._heaviest:
            self._heaviest = node.nbytes
        if len(self._nodes) > self._crowd:
            self._nodes = still_needed(self._nodes)
            self._crowd = max(_CROWD, 2 * len(self._nodes))
        return node

    def _submit_alone(
        self, work: Work, site: Site, after: Sequence[Node], outcome: Outcome | None, gated: bool
    ) -> Node:
        own = self._lane
        gate, executor = (self._gate, self._executor) if gated else (None, None)
        lane = self._context.engine.lane(own.track, own.priority, own.backlog, gate, executor)
        return self._context.submit(work, lane, site, after, outcome)
