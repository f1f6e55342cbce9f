"""One rank's side of the collectives of an MPI job.

Each rank sends every other one its entry, so all of them come to the same verdict on their own. A
small input rides along, and that is all. For big ones, and for transfers, each rank that has seen
all the entries then *commits*. Until it does, it may still withdraw, and no array moves until every
rank has committed. So a call is either called off before MPI has touched its memory, or completes.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from millstream.base.errors import CollectiveError, DeadlockError
from millstream.base.sites import Site
from millstream.kernels.collectives.calls import Call, Disagreement, results
from millstream.kernels.collectives.transport import Channel, Part, Ticket, is_small
from millstream.memory.allocator import HostArray
from millstream.scheduler.transports import exchange, movement, reports
from millstream.scheduler.transports.meetings import Book, Meeting
from millstream.scheduler.transports.mpi import headers
from millstream.scheduler.transports.mpi.flows import Flow, Route
from millstream.scheduler.transports.mpi.link import Link, Request
from millstream.scheduler.transports.mpi.poller import LINGER
from millstream.scheduler.transports.reports import Entry
from millstream.streams.engine.failure import summary
from millstream.streams.engine.node import Node

_NO_TAG = -1
_now = time.perf_counter_ns


@attrs.define(eq=False)
class Heard:
    """What the peers have sent for a meeting, by seat."""

    payloads: dict[int, Sequence[bytes]] = attrs.field(factory=dict)
    commitments: dict[int, int] = attrs.field(factory=dict)  # Each is the tag to send under.


@attrs.define(eq=False)
class Crossing:
    """A meeting that this rank has committed to."""

    meeting: Meeting
    part: Part | None  # None once it has timed out.
    seat: int
    calls: list[Call]
    inputs: Sequence[HostArray]
    outputs: Sequence[HostArray]
    flow: Flow | None = None
    requests: list[Request] = attrs.field(factory=list)
    progressed: int = attrs.field(factory=_now)

    def awaited(self) -> list[int]:
        members, heard = self.meeting.channel.members, self.meeting.state.commitments
        silent = [rank for seat, rank in enumerate(members) if seat not in heard]
        return silent or [rank for seat, rank in enumerate(members) if seat != self.seat]


class MpiTransport:
    """`post` and `withdraw` only queue messages. The rest is for whoever has the poller's turn."""

    remote = True

    def __init__(self, link: Link, poll: Callable[[Callable[[], bool] | None], None]) -> None:
        self.rank = link.rank
        self.size = link.size
        self.name = f"mpi{link.run}"
        self.book = Book(_now)
        self.crossings: dict[tuple[str, int], Crossing] = {}
        self.flowing: list[Crossing] = []
        self._link = link
        self._poll = poll
        self._full: list[Meeting] = []  # Under the book.
        self._slow: dict[str, bool] = {}  # By channel: whether its last call had a long wait.

    def expect(self, ticket: Ticket, node: Node) -> None:
        pass

    def post(self, part: Part) -> None:
        ticket, call = part.ticket, part.call
        payload = [array.tobytes() for array in part.inputs] if is_small(call) else None
        header = headers.encode(ticket.channel, ticket.seat, Entry(call, part.site))
        with self.book:
            if ticket.used:
                return
            meeting = self.book.join(part)
            if meeting.verdict is None:
                self._send(ticket, "enter", header, payload, call)
            if meeting.parts and meeting.full:
                self._full.append(meeting)
        slow = self._slow.get(ticket.channel.key)
        self._poll(None if slow else lambda: part.over)

    def withdraw(self, ticket: Ticket, site: Site, excuse: str) -> bool:
        entry = Entry(None, site, excuse)
        with self.book:
            verb = "retract" if ticket.used else "enter"
            if not self.book.withdraw(ticket, entry):
                return False
            self._send(ticket, verb, headers.encode(ticket.channel, ticket.seat, entry))
        self._poll(None)
        return True

    def awaits(self, ticket: Ticket) -> Iterable[Node]:
        return ()

    def status(self, ticket: Ticket) -> str | None:
        crossing = self.crossings.get((ticket.channel.key, ticket.number))
        if crossing is None:
            return self.book.status(ticket)
        peers = reports.name_ranks(crossing.awaited())
        return f"is exchanging data with {peers} in {crossing.meeting.title}"

    def _peers(self, channel: Channel) -> list[int]:
        return [rank for rank in channel.members if rank != self.rank]

    def _send(
        self,
        ticket: Ticket,
        verb: str,
        header: bytes,
        payload: Any = None,
        call: Call | None = None,
    ) -> None:
        channel = ticket.channel
        peers = self._peers(channel)
        if call is not None and call.kind.to_root and payload is not None:
            root = channel.members[call.root or 0]
            if root in peers:
                peers.remove(root)
                self._link.send([root], verb, header, ticket.number, payload)
            payload = None
        self._link.send(peers, verb, header, ticket.number, payload)

    # What the peers say.

    def on_enter(self, peer: int, header: bytes, number: int, payload: Any) -> None:
        channel, seat, entry = headers.decode(header)
        with self.book:
            meeting = self.book.meeting(channel, number)
            if payload is not None:
                _heard(meeting).payloads[seat] = payload
            self.book.enter(meeting, seat, entry)
            if meeting.parts and meeting.full:
                self._full.append(meeting)

    def on_retract(self, peer: int, header: bytes, number: int, payload: None) -> None:
        channel, seat, entry = headers.decode(header)
        with self.book:
            if (meeting := self.book.find(channel.key, number)) is not None:
                self.book.enter(meeting, seat, entry)
        if (crossing := self.crossings.get((channel.key, number))) is not None:
            entries = {**crossing.meeting.entries, seat: entry}
            self._end(crossing, reports.peer_failed(reports.absence(channel, number, entries)))

    def on_commit(self, peer: int, key: str, number: int, seat: int, tag: int) -> None:
        crossing = self.crossings.get((key, number))
        meeting = self.book.find(key, number) if crossing is None else crossing.meeting
        if meeting is not None:
            _heard(meeting).commitments[seat] = tag
        if crossing is not None:
            self._cross(crossing)

    def on_broken(self, peer: int, group: str, report: str) -> None:
        """`peer` will commit to nothing more in this group."""
        self.break_group(group, report)
        for crossing in list(self.crossings.values()):
            waits = crossing.flow is None and peer in crossing.awaited()
            if waits and crossing.meeting.channel.group == group:
                self._end(crossing, DeadlockError(report))

    def break_group(self, group: str, report: str) -> None:
        with self.book:
            if not self.book.is_broken(group):
                self.book.break_group(group, report)
                self._link.send(self._link.peers, "broken", group, report)

    # Carrying out what has been agreed.

    def settle(self) -> bool:
        """Go ahead with the meetings that are full. Returns whether there were any."""
        if not self._full:
            return False
        with self.book:
            full, self._full = self._full, []
            # A withdrawal that came right behind the last entry has left one without parts.
            closed = [(meeting, self.book.close(meeting)) for meeting in full if meeting.parts]
        for meeting, parts in closed:
            if len(parts) < len(meeting.entries):
                self._begin(meeting, parts[0])
            elif (among_ourselves := exchange.prepare(meeting, parts)) is not None:
                among_ourselves.carry()
        return True

    def _begin(self, meeting: Meeting, part: Part) -> None:
        channel, ticket, entries = meeting.channel, part.ticket, meeting.entries
        part.joined = part.node.lane.engine.now()
        self._slow[channel.key] = _now() - meeting.since > 3e9 * LINGER
        calls = [call for seat in range(len(entries)) if (call := entries[seat].call)]
        small = all(map(is_small, calls))
        try:
            outputs = part.outputs(results(calls)[ticket.seat])
            tag = _NO_TAG if small else self._link.take_tag()
        except Disagreement as field:
            part.finish(
                CollectiveError(reports.mismatch(channel, ticket.number, entries, str(field)))
            )
            return
        except Exception as error:
            entry = Entry(None, part.site, f"failed with {summary(error)}")
            self._send(ticket, "retract", headers.encode(channel, ticket.seat, entry))
            part.finish(error)
            return
        if small and not channel.paired:
            _fill(meeting, calls, ticket.seat, part.inputs, outputs)
            part.finish()
            return
        _heard(meeting).commitments[ticket.seat] = tag
        self._link.send(
            self._peers(channel), "commit", channel.key, ticket.number, ticket.seat, tag
        )
        crossing = Crossing(meeting, part, ticket.seat, calls, part.inputs, outputs)
        self.crossings[channel.key, ticket.number] = crossing
        self._cross(crossing)

    def _cross(self, crossing: Crossing) -> None:
        """Start moving the data, if every rank has committed."""
        meeting, calls, seat = crossing.meeting, crossing.calls, crossing.seat
        commitments = meeting.state.commitments
        if len(commitments) < len(calls):
            return
        if all(map(is_small, calls)):
            _fill(meeting, calls, seat, crossing.inputs, crossing.outputs)
            self._end(crossing)
            return
        tags = [commitments[each] for each in range(len(calls))]
        members = meeting.channel.members
        route = Route(self._link, seat, members, tags, calls, crossing.inputs, crossing.outputs)
        crossing.flow = route.flow()
        self.flowing.append(crossing)

    def advance(self) -> bool:
        """Take a step in each flow that can. Returns whether any could."""
        ready = [each for each in self.flowing if self._link.done(each.requests)]
        for crossing in ready:
            assert crossing.flow is not None
            crossing.progressed = _now()
            if (requests := next(crossing.flow, None)) is not None:
                crossing.requests = requests
            else:
                self.flowing.remove(crossing)
                self._end(crossing)
        return bool(ready)

    def _end(self, crossing: Crossing, error: Exception | None = None) -> None:
        meeting = crossing.meeting
        del self.crossings[meeting.channel.key, meeting.number]
        self._link.free_tag(meeting.state.commitments[crossing.seat])
        if crossing.part is not None:
            crossing.part.finish(error)

    def strand(self, crossing: Crossing, report: str) -> None:
        """Fail a crossing's task. MPI can't take a send back, so the crossing itself goes on."""
        part, crossing.part = crossing.part, None
        assert part is not None
        part.stranded = True
        part.finish(DeadlockError(report))


def _heard(meeting: Meeting) -> Heard:
    if meeting.state is None:
        meeting.state = Heard()
    heard: Heard = meeting.state
    return heard


def _fill(
    meeting: Meeting,
    calls: Sequence[Call],
    seat: int,
    own: Sequence[HostArray],
    outputs: Sequence[HostArray],
) -> None:
    """Work out this rank's results from the inputs that came with the entries."""
    if not outputs:
        return
    inputs = [own] * len(calls)
    for other, payload in _heard(meeting).payloads.items():
        pairs = zip(payload, calls[other].inputs, strict=True)
        inputs[other] = [np.frombuffer(data, layout.dtype) for data, layout in pairs]
    for step in movement.steps(calls, inputs, {seat: outputs}):
        step()
