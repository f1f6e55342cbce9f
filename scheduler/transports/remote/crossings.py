"""Collectives whose data moves after their description: big ones, transfers, and a GPU's.

Each rank that has seen all the entries *commits*. Until it does, it may still withdraw, and no
array moves until every rank has committed. So a call is either called off before the library has
touched its memory, or completes. Commitments go round the ring backwards, so that each rank learns
the tags of just those that it will send to.

A `Fabric` needs its collectives in one order on all ranks, whatever their streams and groups. That
is Skeen's algorithm: each rank commits with a stamp from a counter of its own, the collective's
stamp is the highest of them, and it goes when no other can still get a lower one.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import attrs

from millstream.base.errors import DeadlockError
from millstream.kernels.collectives.calls import Call
from millstream.kernels.collectives.core import Part, Staging, Ticket
from millstream.memory.allocator import Array
from millstream.scheduler.transports import movement
from millstream.scheduler.transports.meetings import Meeting
from millstream.scheduler.transports.remote.flows import Route
from millstream.scheduler.transports.remote.link import Finished, Link
from millstream.scheduler.transports.remote.messages import Commit
from millstream.scheduler.transports.remote.rounds import rounds
from millstream.streams.engine.core import Node

_BRIEF_BYTES = 4 << 20  # Of a rank's inputs and outputs. Any thread may move this much.


class Fabric(Protocol):
    """Moves data in the devices' own memory, one collective at a time."""

    def staging(self, call: Call) -> Staging | None:
        """How it sees the call's arrays, or None if they have to pass through the host."""

    def flow(self, crossing: "Crossing") -> Iterator[Finished]: ...


@attrs.define(eq=False)
class Commitments:
    """Those that a rank has heard of, for one meeting."""

    tags: dict[int, int] = attrs.field(factory=dict)  # By seat: the tag to send to it under.
    stamp: int = 0  # The highest so far.


@attrs.define(eq=False)
class Crossing:
    """A meeting that this rank has committed to."""

    meeting: Meeting
    part: Part | None  # None once it has timed out.
    ticket: Ticket
    node: Node
    calls: Sequence[Call]
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    commitments: Commitments
    fill: Callable[[], None] | None  # Set if the data has come already, with the entries.
    rounds_told: int = 0
    agreed: bool = False
    brief: bool = True
    flow: Iterator[Finished] | None = None
    finished: Finished = lambda: True
    progressed: int = attrs.field(factory=time.perf_counter_ns)

    @property
    def place(self) -> tuple[int, str, int]:
        """In the order of a fabric's collectives. Until all have committed, it may move back."""
        return self.commitments.stamp, self.meeting.channel.key, self.meeting.number

    def awaited(self) -> list[int]:
        members, seat = self.meeting.channel.members, self.ticket.seat
        size, heard = len(members), self.commitments.tags
        due = [(seat + hop.length) % size for hop in rounds(size)[self.rounds_told - 1].hops]
        silent = [each for each in due if each not in heard]
        return sorted(members[each] for each in silent or range(size) if each != seat)


class Crossings:
    """For whoever has the poller's turn."""

    def __init__(self, link: Link, fabric: Fabric | None) -> None:
        self.open: dict[tuple[str, int], Crossing] = {}
        self.flowing: list[Crossing] = []
        self.long = 0  # How many of those aren't brief.
        self._fabric = fabric
        self._link = link
        self._stamp = 0
        self._for_fabric: list[Crossing] = []

    def commit(
        self,
        meeting: Meeting,
        part: Part,
        calls: Sequence[Call],
        outputs: Sequence[Array],
        commitments: Commitments,
        fill: Callable[[], None] | None,
    ) -> None:
        """Raises QueueFullError."""
        ticket = part.ticket
        commitments.tags[ticket.seat] = self._link.take_tag()
        crossing = Crossing(
            meeting, part, ticket, part.node, calls, part.inputs, outputs, commitments, fill
        )
        self.open[ticket.channel.key, ticket.number] = crossing
        if not part.staging.on_host:
            self._stamp += 1
            commitments.stamp = max(commitments.stamp, self._stamp)
            self._for_fabric.append(crossing)
        self.pass_on(crossing)

    def pass_on(self, crossing: Crossing) -> None:
        """Tell of the commitments so far, and start moving the data if they are all there."""
        channel, seat = crossing.meeting.channel, crossing.ticket.seat
        size, heard = len(channel.members), crossing.commitments
        for number, (_, hops) in enumerate(rounds(size)):
            if number == crossing.rounds_told:
                crossing.rounds_told += 1
                peers = [channel.members[seat - hop.length] for hop in hops]
                words = channel.key, crossing.meeting.number, seat, heard.tags[seat], heard.stamp
                self._link.send(peers, Commit(*words))
                self._link.flush()
            for hop in hops:
                if (seat + hop.length) % size not in heard.tags:
                    return
        crossing.agreed = True
        if crossing.fill is not None:
            crossing.fill()
            self.end(crossing)
        elif crossing in self._for_fabric:
            self._stamp = max(self._stamp, heard.stamp)
        else:
            inputs, outputs = crossing.inputs, crossing.outputs
            route = Route(
                self._link, seat, channel.members, heard.tags, crossing.calls, inputs, outputs
            )
            nbytes = sum([array.nbytes for array in (*inputs, *outputs)])
            crossing.brief = movement.weight(crossing.calls[seat], nbytes) <= _BRIEF_BYTES
            self._start(crossing, map(self._link.watch, route.flow()))

    def advance(self, *, brief: bool) -> bool:
        """Take a step in each flow of this sort that can. Returns whether any could."""
        progressed = False
        for crossing in self.flowing.copy():
            if crossing.brief is not brief or not crossing.finished():
                continue
            assert crossing.flow is not None
            progressed = True
            crossing.progressed = time.perf_counter_ns()
            if (finished := next(crossing.flow, None)) is not None:
                crossing.finished = finished
            else:
                self.flowing.remove(crossing)
                self.long -= not crossing.brief
                self.end(crossing)
        return (bool(self._for_fabric) and self._feed_fabric()) or progressed

    def _feed_fabric(self) -> bool:
        assert self._fabric is not None
        # One that has begun stays first, since all that come later get higher stamps.
        first = min(self._for_fabric, key=lambda crossing: crossing.place)
        if not first.agreed or first.flow is not None:
            return False
        self._start(first, self._fabric.flow(first))
        return True

    def _start(self, crossing: Crossing, flow: Iterator[Finished]) -> None:
        crossing.flow = flow
        self.flowing.append(crossing)
        self.long += not crossing.brief

    def end(self, crossing: Crossing, error: Exception | None = None) -> None:
        del self.open[crossing.meeting.channel.key, crossing.meeting.number]
        self._link.free_tag(crossing.commitments.tags[crossing.ticket.seat])
        if crossing in self._for_fabric:
            self._for_fabric.remove(crossing)
        if crossing.part is not None:
            crossing.part.finish(error)

    def strand(self, crossing: Crossing, report: str) -> None:
        """Fail a crossing's task. A send can't be taken back, so the crossing itself goes on."""
        part, crossing.part = crossing.part, None
        assert part is not None
        part.halted = True
        part.finish(DeadlockError(report))
