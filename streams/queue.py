"""Queues: like streams, but several tasks run at once."""

import itertools
from collections.abc import Sequence

from millstream.base.sites import Site, caller
from millstream.streams.checks.happens_before import see
from millstream.streams.context import DeviceContext
from millstream.streams.engine.gate import Gate
from millstream.streams.engine.node import Node, Outcome
from millstream.streams.engine.work import Kind, Work, marker
from millstream.streams.stream import Stream
from millstream.streams.throttle import Room
from millstream.streams.waiting import until
from millstream.tracing.records import Track

_CROWD = 64


class Queue(Stream):
    """Up to `concurrency` of its ready tasks run at once, in no order. Made by `device.queue()`.

    Each task gets a lane of its own, and all of them pass one gate. The lane that it has as a
    stream holds only its waits, which every later task comes after.
    """

    def __init__(
        self, context: DeviceContext, track: Track, priority: int, concurrency: int
    ) -> None:
        super().__init__(context, track, priority)
        self._gate = Gate(concurrency)
        self._waits: Sequence[Node] = ()
        self._nodes: list[Node] = []  # Its tasks, but for some that are over and forgotten.
        self._marks: Sequence[Node] = ()  # The latest `record`, which stands for all before it.
        self._crowd = _CROWD
        self._heaviest = 0  # The most bytes that any of its tasks has had.
        self._reuse_lane = None

    @property
    def concurrency(self) -> int:
        return self._gate.capacity

    def _enqueue(
        self, work: Work, site: Site, after: Sequence[Node], outcome: Outcome | None
    ) -> Node:
        # One that waits for other ranks takes no place: theirs might be behind it in their queues.
        node = self._submit_alone(
            work, site, (*self._waits, *after), outcome, not work.needs_peers()
        )
        self._nodes.append(node)
        if node.nbytes > self._heaviest:
            self._heaviest = node.nbytes
        if len(self._nodes) > self._crowd:
            self._nodes = [each for each in self._nodes if each.callbacks or not each.spent]
            self._crowd = max(_CROWD, 2 * len(self._nodes))
        return node

    def _submit_alone(
        self, work: Work, site: Site, after: Sequence[Node], outcome: Outcome | None, gated: bool
    ) -> Node:
        own = self._lane
        lane = self._engine.lane(
            own.track, own.priority, own.backlog, self._gate if gated else None
        )
        return self._context.submit(work, lane, site, after, outcome)

    def _preflight(self, work: Work, site: Site, after: Sequence[Node], tasks: int) -> None:
        super()._preflight(work, site, (*self._waits, *after), tasks)

    def _mark(self, site: Site) -> Node:
        marked = self._marks[0].id if self._marks else 0
        # The marker looks through these whenever it wakes, which is seldom if the last is first.
        since = itertools.takewhile(lambda node: node.id > marked, reversed(self._nodes))
        after = (*since, *self._marks, *self._waits)
        self._marks = (self._submit_alone(marker(Kind.RECORD), site, after, None, False),)
        return self._marks[0]

    def _wait_for(self, node: Node, site: Site) -> None:
        self._waits = (self._context.submit(marker(Kind.WAIT), self._lane, site, (node,), None),)

    def _blockers(self, room: Room) -> Sequence[Node]:
        return [node for node in self._excluded(room) if not node.done]

    def _observe(self, room: Room) -> None:
        if self._context.order is not None:
            for node in self._excluded(room):
                see(node.lane, node.id)

    def _excluded(self, room: Room) -> list[Node]:
        if room.tasks > 1 and room.nbytes > self._heaviest:
            return []
        return [node for node in self._nodes if room.excludes(node)]

    async def _drained(self) -> None:
        await until(self._mark(caller()))
