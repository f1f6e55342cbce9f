"""Queues: like streams, but several tasks run at once."""

import itertools
from collections.abc import Sequence

from millstream.base.sites import Site, caller
from millstream.streams.node import Gate, Lane, Node
from millstream.streams.stream import Host, Stream
from millstream.streams.waiting import until
from millstream.streams.work import RECORD, WAIT, Marker, Work
from millstream.tracing.records import Track

_CROWD = 64


class Queue(Stream):
    """Up to `concurrency` of its ready tasks run at once, in no order. Made by `device.queue()`.

    Each task gets a lane of its own, and all of them pass one gate. The lane that it has as a
    stream holds only its waits, which every later task comes after.
    """

    def __init__(self, device: Host, track: Track, priority: int, concurrency: int) -> None:
        super().__init__(device, track, priority)
        self._gate = Gate(concurrency)
        self._waits: Sequence[Node] = ()
        self._nodes: list[Node] = []  # Its tasks, but for some that are over and forgotten.
        self._marks: Sequence[Node] = ()  # The latest `record`, which stands for all before it.
        self._crowd = _CROWD
        self._reuse_lane = None

    @property
    def concurrency(self) -> int:
        return self._gate.capacity

    def _new_lane(self, gate: Gate | None) -> Lane:
        lane = self._lane
        return Lane(self._core, lane.track, lane.priority, lane.backlog, gate)

    def _enqueue(self, work: Work, site: Site, after: Sequence[Node] = ()) -> Node:
        node = self._core.submit(work, self._new_lane(self._gate), site, (*self._waits, *after))
        self._nodes.append(node)
        if len(self._nodes) > self._crowd:
            self._nodes = [each for each in self._nodes if each.callbacks or not each.spent]
            self._crowd = max(_CROWD, 2 * len(self._nodes))
        return node

    def _preflight(self, work: Work, site: Site, after: Sequence[Node]) -> None:
        self._core.preflight(work, self._lane, site, (*self._waits, *after))

    def _mark(self, site: Site) -> Node:
        marked = self._marks[0].id if self._marks else 0
        # The marker looks through these whenever it wakes, which is seldom if the last is first.
        since = itertools.takewhile(lambda node: node.id > marked, reversed(self._nodes))
        after = (*since, *self._marks, *self._waits)
        self._marks = (self._core.submit(Marker(RECORD), self._new_lane(None), site, after),)
        return self._marks[0]

    def _wait_for(self, node: Node, site: Site) -> None:
        self._waits = (self._core.submit(Marker(WAIT), self._lane, site, (node,)),)

    def _unfinished(self) -> Sequence[Node]:
        return [node for node in self._nodes if not node.done]

    def _unobserved(self) -> Sequence[Node]:
        return self._nodes

    async def _drained(self) -> None:
        await until(self._mark(caller()))
