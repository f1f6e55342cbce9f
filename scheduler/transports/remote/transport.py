"""One rank's side of the collectives between processes: agreeing on each call.

Every rank learns every other's entry, passed on in `rounds`, so all come to the same verdict on
their own. A small input rides along, and that is all. Any other call becomes a `Crossing`.
What keeps a call from taking place is rare, and goes straight to each peer.
"""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import astuple

from millstream.base.errors import CollectiveError, DeadlockError
from millstream.base.sites import Site
from millstream.kernels.collectives.calls import BARRIER, Call, Disagreement, Layouts, results
from millstream.kernels.collectives.membership import Taken
from millstream.kernels.collectives.transport import Channel, Part, Staging, Ticket, is_small
from millstream.memory.allocator import HostArray
from millstream.scheduler.transports import exchange, movement, reports
from millstream.scheduler.transports.meetings import Book, Meeting
from millstream.scheduler.transports.remote import headers
from millstream.scheduler.transports.remote.crossings import Commitments, Crossings, Fabric
from millstream.scheduler.transports.remote.link import Link
from millstream.scheduler.transports.remote.messages import (
    Broken,
    Commit,
    Enter,
    Excuse,
    Left,
    Word,
)
from millstream.scheduler.transports.remote.rounds import RADIX, rounds
from millstream.scheduler.transports.reports import Entry
from millstream.streams.engine.core import Node
from millstream.streams.engine.failure import summary

LINGER = 400e-6
"""The seconds for which an answer is worth spinning for: a few times what two thread hops take."""

_LINGER_NS = int(1e9 * LINGER)
_LONG_WAIT_NS = 3 * _LINGER_NS
_LONGEST_HELP_NS = 5 * _LINGER_NS  # However many answers keep coming.
_MOST_HEADERS = 256


class Line:
    """What a rank keeps for one channel. Under the book."""

    def __init__(self, channel: Channel, rank: int) -> None:
        members, size = channel.members, len(channel.members)
        seat = members.index(rank)
        self.channel = channel
        self.peers = [each for each in members if each != rank]
        self.relays: list[tuple[list[int], list[int]]] = []
        """Each message of a meeting: the seats whose entries it has, and the ranks it goes to."""
        for _, hops in rounds(size) if self.peers else ():
            for length, reach, _ in hops:
                if not self.relays or len(self.relays[-1][0]) != reach:
                    self.relays.append(([(seat - back) % size for back in range(reach)], []))
                self.relays[-1][1].append(members[(seat + length) % size])
        self.slow = False  # Whether its last call had a long wait.
        self._headers: dict[tuple[int, int], tuple[Entry, bytes]] = {}
        self._agreed: tuple[list[Call], Sequence[Layouts]] = [], ()
        self._all_full = 0  # The meetings below this number have been full, and so have these:
        self._also_full: set[int] = set()

    def describe(self, call: Call, site: Site) -> tuple[Entry, bytes]:
        """A loop repeats the very same objects, which the entry keeps alive for their ids."""
        key = id(call), id(site)
        found = self._headers.get(key)
        if found is None:
            if len(self._headers) >= _MOST_HEADERS:
                self._headers.clear()
            entry = Entry(call, site)
            found = self._headers[key] = entry, headers.encode(self.channel, entry)
        return found

    def results(self, calls: list[Call]) -> Sequence[Layouts]:
        """For whoever has the poller's turn. Raises `Disagreement`."""
        if calls != self._agreed[0]:
            self._agreed = calls, results(calls)
        return self._agreed[1]

    def was_full(self, number: int) -> bool:
        return number < self._all_full or number in self._also_full

    def note_full(self, number: int) -> None:
        if number == self._all_full:
            self._all_full += 1
            while self._also_full and self._all_full in self._also_full:
                self._also_full.remove(self._all_full)
                self._all_full += 1
        elif number > self._all_full:
            self._also_full.add(number)


class Heard:
    """What has come for a meeting, besides its entries."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self.words: dict[int, Word] = {}  # Under the book until it is full. No excuse has one.
        self.relayed = 0  # How many of the line's relays have gone. Under the book.
        self._commitments: Commitments | None = None  # For whoever has the poller's turn.

    def commitments(self) -> Commitments:
        if self._commitments is None:
            self._commitments = Commitments()
        return self._commitments


class RemoteTransport:
    """`post` and `withdraw` only queue messages. The rest is for whoever has the poller's turn."""

    def __init__(
        self, link: Link, fabric: Fabric | None, poll: Callable[[Part | None], None]
    ) -> None:
        self.rank = link.rank
        self.size = link.size
        self.name = f"{link.name}{link.run}"
        self.remote = True
        self.host: Staging  # Set when the rank's device has opened.
        self.book = Book(None)
        self.crossings = Crossings(link, fabric)
        self._open = self.crossings.open
        self._link = link
        self._fabric = fabric
        self._poll = poll
        self._lines: dict[str, Line] = {}  # Under the book.
        self._full: list[Meeting] = []  # Under the book.
        self.handlers: dict[type, Callable[..., None]] = {
            Excuse: self._on_excuse,
            Commit: self._on_commit,
            Broken: self._on_broken,
            Left: self.on_left,
        }
        """By a message's type. Each takes the sender and the message's fields."""

    def staging(self, ticket: Ticket, call: Call) -> Staging:
        fabric = self._fabric
        if fabric is None or call.kind is BARRIER or len(set(ticket.channel.members)) == 1:
            return self.host
        return fabric.staging(call) or self.host

    def expect(self, ticket: Ticket, node: Node) -> None:
        pass

    def post(self, part: Part) -> None:
        ticket, payload = part.ticket, None
        if part.staging.on_host and is_small(part.call, len(ticket.channel.members)):
            payload = [array.tobytes() for array in part.inputs]
        with self.book:
            if ticket.used:
                return
            line = self._line(ticket.channel)
            entry, header = line.describe(part.call, part.site)
            meeting = self.book.join(part, entry)
            if meeting.verdict is None:
                self._heard(meeting).words[ticket.seat] = ticket.seat, header, payload
                self._relay(meeting)
        self._poll(None if line.slow else part)

    def withdraw(self, ticket: Ticket, site: Site, excuse: str) -> bool:
        entry = Entry(None, site, excuse)
        with self.book:
            meeting = self.book.withdraw(ticket, entry)
            if meeting is None:
                return False
            self._excuse(ticket, entry)
            self._relay(meeting)
        self._poll(None)
        return True

    def awaits(self, ticket: Ticket) -> Iterable[Node]:
        return ()

    def status(self, ticket: Ticket) -> str | None:
        crossing = self._open.get((ticket.channel.key, ticket.number))
        if crossing is not None:
            peers = reports.name_ranks(crossing.awaited())
            return f"is exchanging data with {peers} in {crossing.meeting.title}"
        waits = self.book.status(ticket)
        if waits is not None and len(ticket.channel.members) > RADIX:
            return f"{waits}, or for others to pass on that they have"
        return waits

    def _line(self, channel: Channel) -> Line:
        line = self._lines.get(channel.key)
        if line is None:
            line = self._lines[channel.key] = Line(channel, self.rank)
        return line

    def _heard(self, meeting: Meeting) -> Heard:
        if meeting.state is None:
            meeting.state = Heard(self._line(meeting.channel))
        heard: Heard = meeting.state
        return heard

    def _relay(self, meeting: Meeting) -> None:
        """It has a new entry: send the messages that were waiting for that. Under the book."""
        heard = self._heard(meeting)
        line = heard.line
        while heard.relayed < len(line.relays):
            seats, peers = line.relays[heard.relayed]
            words = []
            for seat in seats:
                if seat not in meeting.entries:
                    return
                if seat in heard.words:
                    words.append(heard.words[seat])
            if words:
                self._link.send(peers, Enter(meeting.number, words))
            heard.relayed += 1
        if meeting.is_full() and not line.was_full(meeting.number):
            line.note_full(meeting.number)
            if meeting.parts:
                self._full.append(meeting)

    def _excuse(self, ticket: Ticket, entry: Entry) -> None:
        """Under the book."""
        header = headers.encode(ticket.channel, entry)
        peers = self._line(ticket.channel).peers
        self._link.send(peers, Excuse(ticket.number, ticket.seat, header))

    # For the poller.

    def pending(self) -> bool:
        return bool(self.book.waiting or self._open or self._link.busy())

    def converse(self) -> bool:
        """Send, receive and move all that is quick. Returns whether anything came of it."""
        link = self._link
        link.flush()
        arrivals = link.receive()
        for peer, _, message in arrivals:
            if type(message) is Enter:
                self._on_enter(peer, message.number, message.words)
            else:
                self.handlers[type(message)](peer, *astuple(message))
        progressed = self._settle() or bool(arrivals)
        if self._open and self.crossings.advance(brief=True):
            progressed = True
        link.flush()
        return progressed

    def help_along(self, part: Part) -> None:
        """Spin until the part is over, for as long as that is likely to be soon."""
        now = start = active = time.perf_counter_ns()
        while now - active < _LINGER_NS and now - start < _LONGEST_HELP_NS:
            progressed = self.converse()
            if part.over or (progressed and self.crossings.long):
                return
            now = time.perf_counter_ns()
            if progressed:
                active = now

    # What the peers say.

    def _on_enter(self, peer: int, number: int, words: list[Word]) -> None:
        channel, entry = headers.decode(words[0][1])
        with self.book:
            if self._line(channel).was_full(number):  # Excuses have overtaken these.
                return
            meeting = self.book.meeting(channel, number)
            heard, decoded = self._heard(meeting), words[0][1]
            for word in words:
                seat, header, _ = word
                if header != decoded:
                    entry, decoded = headers.decode(header)[1], header
                if seat not in meeting.entries:
                    heard.words[seat] = word
                    self.book.enter(meeting, seat, entry)
            self._relay(meeting)

    def _on_excuse(self, peer: int, number: int, seat: int, header: bytes) -> None:
        channel, entry = headers.decode(header)
        with self.book:
            meeting = self.book.find(channel.key, number)
            if meeting is not None or not self._line(channel).was_full(number):
                meeting = self.book.meeting(channel, number)
                self.book.enter(meeting, seat, entry)
                self._relay(meeting)
        if (crossing := self._open.get((channel.key, number))) is not None:
            text = reports.absence(channel, number, {**crossing.meeting.entries, seat: entry})
            self.crossings.end(crossing, reports.peer_failed(text))

    def _on_commit(self, peer: int, key: str, number: int, seat: int, tag: int, stamp: int) -> None:
        crossing = self._open.get((key, number))
        meeting = self.book.find(key, number) if crossing is None else crossing.meeting
        if meeting is not None:
            commitments = self._heard(meeting).commitments()
            commitments.tags[seat] = tag
            commitments.stamp = max(commitments.stamp, stamp)
        if crossing is not None:
            self.crossings.pass_on(crossing)

    def on_left(self, peer: int, taken: Taken) -> None:
        with self.book:
            for meeting in self.book.depart(peer, taken, "returned without joining"):
                self._relay(meeting)

    def _on_broken(self, peer: int, group: str, report: str, lost: list[tuple[str, int]]) -> None:
        """`peer` had entered the `lost` meetings, and will never commit to them."""
        self.break_group(group, report)
        for key in lost:
            if (crossing := self._open.get(key)) is not None:
                self.crossings.end(crossing, DeadlockError(report))

    def break_group(self, group: str, report: str) -> None:
        with self.book:
            if not self.book.is_broken(group):
                ours = [each for each in self.book.waiting if each.channel.group == group]
                lost = [(each.channel.key, each.number) for each in ours]
                self.book.break_group(group, report)
                self._link.send(self._link.peers, Broken(group, report, lost))

    def repeat(self, peer: int, key: str, number: int) -> bool:
        """Send this rank's entry straight to `peer`. Returns whether it has one."""
        with self.book:
            meeting = self.book.find(key, number)
            if meeting is None:
                return False
            word = self._heard(meeting).words.get(meeting.channel.members.index(self.rank))
            if word is not None:
                self._link.send([peer], Enter(number, [word]))
            return word is not None

    # Carrying out what has been agreed.

    def _settle(self) -> bool:
        """Go ahead with the meetings that are full. Returns whether there were any."""
        if not self._full:
            return False
        with self.book:
            # A withdrawal that came right behind the last entry has left one without parts.
            closed = []
            for meeting in self._full:
                if meeting.parts:
                    closed.append((meeting, self.book.close(meeting)))
            self._full.clear()
        for meeting, parts in closed:
            if len(parts) < len(meeting.entries):
                self._begin(meeting, parts[0])
            elif (among_ourselves := exchange.prepare(meeting, parts)) is not None:
                among_ourselves.carry()
        return True

    def _begin(self, meeting: Meeting, part: Part) -> None:
        channel, ticket, heard = meeting.channel, part.ticket, self._heard(meeting)
        if part.node.timed:
            part.joined = part.node.engine.now()
        heard.line.slow = time.perf_counter_ns() - meeting.since > _LONG_WAIT_NS
        calls: list[Any] = []
        small = True
        for seat in range(len(channel.members)):
            calls.append(meeting.entries[seat].call)
            small = small and heard.words[seat][2] is not None
        error: Exception | None = None
        try:
            outputs = part.outputs(heard.line.results(calls)[ticket.seat])
            if channel.paired or not small:
                fill = functools.partial(_fill, heard, calls, part.inputs, ticket.seat, outputs)
                commitments = heard.commitments()
                self.crossings.commit(
                    meeting, part, calls, outputs, commitments, fill if small else None
                )
                return
            _fill(heard, calls, part.inputs, ticket.seat, outputs)
        except Disagreement as field:
            text = reports.mismatch(channel, ticket.number, meeting.entries, str(field))
            error = CollectiveError(text)
        except Exception as caught:
            if (channel.key, ticket.number) in self._open:  # Too late for an excuse.
                raise
            with self.book:
                self._excuse(ticket, Entry(None, part.site, f"failed with {summary(caught)}"))
            part.finish(caught)
            return
        part.finish(error)


def _fill(
    heard: Heard, calls: list[Any], own: Sequence[HostArray], seat: int, outputs: list[HostArray]
) -> None:
    """Work out this rank's results from the inputs that came with the entries."""
    if not outputs:
        return
    inputs = [own] * len(calls)
    for other, _, payload in heard.words.values():
        if other != seat and payload is not None:
            layouts = calls[other].inputs
            inputs[other] = [
                np.frombuffer(payload[at], layouts[at].dtype) for at in range(len(layouts))
            ]
    movement.move(calls, inputs, {seat: outputs})
