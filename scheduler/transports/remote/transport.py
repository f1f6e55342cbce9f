"""One rank's side of the collectives between processes.

What keeps a call from taking place is rare, and goes straight to each peer.
"""

from collections.abc import Callable, Iterable

from millstream.base.errors import DeadlockError
from millstream.base.sites import Site
from millstream.kernels.collectives.calls import BARRIER, Call
from millstream.kernels.collectives.core import Part, Staging, Ticket
from millstream.kernels.collectives.membership import Taken
from millstream.scheduler.transports import reports
from millstream.scheduler.transports.remote import headers
from millstream.scheduler.transports.remote.core import Agreement
from millstream.scheduler.transports.remote.crossings import Crossings, Fabric
from millstream.scheduler.transports.remote.link import Link
from millstream.scheduler.transports.remote.messages import (
    Broken,
    Commit,
    Enter,
    Excuse,
    Left,
)
from millstream.scheduler.transports.remote.rounds import RADIX
from millstream.scheduler.transports.reports import Entry
from millstream.streams.engine.core import Node


class RemoteTransport(Agreement):
    """`post` and `withdraw` only queue messages. The rest is for whoever has the poller's turn."""

    def __init__(
        self, link: Link, fabric: Fabric | None, poll: Callable[[Part | None], None]
    ) -> None:
        super().__init__(link, Crossings(link, fabric), poll)
        self.rank = link.rank
        self.size = link.size
        self.name = f"{link.name}{link.run}"
        self.remote = True
        self.host: Staging  # Set when the rank's device has opened.
        self._fabric = fabric
        self.handlers = {
            Excuse: self._on_excuse,
            Commit: self._on_commit,
            Broken: self._on_broken,
            Left: self.on_left,
        }

    def staging(self, ticket: Ticket, call: Call) -> Staging:
        fabric = self._fabric
        if fabric is None or call.kind is BARRIER or len(set(ticket.channel.members)) == 1:
            return self.host
        return fabric.staging(call) or self.host

    def expect(self, ticket: Ticket, node: Node) -> None:
        pass

    def withdraw(self, ticket: Ticket, site: Site, excuse: str) -> bool:
        entry = Entry(None, site, excuse)
        with self.book:
            meeting = self.book.withdraw(ticket, entry)
            if meeting is None:
                return False
            self.excuse(ticket, entry)
            self.relay(meeting)
        self.poll(None)
        return True

    def awaits(self, ticket: Ticket) -> Iterable[Node]:
        return ()

    def status(self, ticket: Ticket) -> str | None:
        crossing = self.crossings.open.get((ticket.channel.key, ticket.number))
        if crossing is not None:
            peers = reports.name_ranks(crossing.awaited())
            return f"is exchanging data with {peers} in {crossing.meeting.title}"
        waits = self.book.status(ticket)
        if waits is not None and len(ticket.channel.members) > RADIX:
            return f"{waits}, or for others to pass on that they have"
        return waits

    # What the peers say.

    def _on_excuse(self, peer: int, number: int, seat: int, header: bytes) -> None:
        channel, entry = headers.decode(header)
        with self.book:
            meeting = self.book.find(channel.key, number)
            if meeting is not None or not self.line(channel).was_full(number):
                meeting = self.book.meeting(channel, number)
                self.book.enter(meeting, seat, entry)
                self.relay(meeting)
        if (crossing := self.crossings.open.get((channel.key, number))) is not None:
            text = reports.absence(channel, number, {**crossing.meeting.entries, seat: entry})
            self.crossings.end(crossing, reports.peer_failed(text))

    def _on_commit(self, peer: int, key: str, number: int, seat: int, tag: int, stamp: int) -> None:
        crossing = self.crossings.open.get((key, number))
        meeting = self.book.find(key, number) if crossing is None else crossing.meeting
        if meeting is not None:
            commitments = self.heard(meeting).commitments()
            commitments.tags[seat] = tag
            commitments.stamp = max(commitments.stamp, stamp)
        if crossing is not None:
            self.crossings.pass_on(crossing)

    def on_left(self, peer: int, taken: Taken) -> None:
        with self.book:
            for meeting in self.book.depart(peer, taken, "returned without joining"):
                self.relay(meeting)

    def _on_broken(self, peer: int, group: str, report: str, lost: list[tuple[str, int]]) -> None:
        """`peer` had entered the `lost` meetings, and will never commit to them."""
        self.break_group(group, report)
        for key in lost:
            if (crossing := self.crossings.open.get(key)) is not None:
                self.crossings.end(crossing, DeadlockError(report))

    def break_group(self, group: str, report: str) -> None:
        with self.book:
            if not self.book.is_broken(group):
                ours = [each for each in self.book.waiting if each.channel.group == group]
                lost = [(each.channel.key, each.number) for each in ours]
                self.book.break_group(group, report)
                self.link.send(self.link.peers, Broken(group, report, lost))

    def repeat(self, peer: int, key: str, number: int) -> bool:
        """Send this rank's entry straight to `peer`. Returns whether it has one."""
        with self.book:
            meeting = self.book.find(key, number)
            if meeting is None:
                return False
            word = self.heard(meeting).words.get(meeting.channel.members.index(self.rank))
            if word is not None:
                self.link.send([peer], Enter(number, [word]))
            return word is not None
