"""The book of collectives that are gathering: who has come, who won't, and for how long.

Every transport keeps one. In one process all ranks write in it. Between processes, each rank has
its own and enters its peers' messages. Nothing here moves data.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from millstream.base.errors import DeadlockError
from millstream.kernels.collectives.membership import Taken
from millstream.kernels.collectives.transport import Channel, Part, Ticket
from millstream.scheduler.transports import reports
from millstream.scheduler.transports.reports import BrokenGroupError, Entry, peer_failed
from millstream.streams.engine.core import Node

Verdict: TypeAlias = tuple[Callable[[str], Exception], str]
"""An error, of which each part gets a copy of its own."""

NEARLY = 0.9
"""When one call times out, so do others that have waited this share of the time. Ranks that wait
for each other then all get the same error, rather than the later one an effect of the earlier."""


class Meeting:
    """All ranks' calls of one number on one channel. The mappings are by seat."""

    def __init__(self, channel: Channel, number: int, order: int) -> None:
        self.channel = channel
        self.number = number
        self.order = order  # Among the book's meetings, by when it was first heard of.
        self.entries: dict[int, Entry] = {}
        self.expected: dict[int, Node] = {}  # Submitted, but not yet posted.
        # The rest may be read only under the book, or once it has been closed.
        self.parts: dict[int, Part] = {}  # This process's, while they wait.
        self.excused = False  # Whether any entry has an excuse.
        self.verdict: Verdict | None = None
        self.since = 0  # When the first of its parts began to wait.
        self.state: Any = None  # The transport's own.

    def is_full(self) -> bool:
        return len(self.entries) == len(self.channel.members)

    @property
    def title(self) -> str:
        return reports.title(self.channel, self.number)

    def missing(self) -> list[int]:
        members = self.channel.members
        return [rank for seat, rank in enumerate(members) if seat not in self.entries]


class Book:
    """Its methods are called inside `with book:`, at whose end the parts that failed are told."""

    def __init__(self, clock: Callable[[], int] | None) -> None:
        self.waiting: dict[Meeting, None] = {}  # Those with parts, the longest waiting first.
        self._clock = clock  # In nanoseconds. None stands for `time.perf_counter_ns`.
        self._meetings: dict[tuple[str, int], Meeting] = {}
        self._departed: dict[int, tuple[Taken, str]] = {}
        self._broken: dict[str, str] = {}  # Each group that has timed out, with the report.
        self._orders = 0
        self._lock = threading.RLock()  # Unlike a plain one, it knows its holder. See `let_go`.
        self._failed: list[tuple[Part, Verdict]] = []

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        if not self._failed:
            self._lock.release()
            return
        failed, self._failed = self._failed, []
        self._lock.release()
        for part, (error, text) in failed:
            part.finish(error(text))

    def let_go(self) -> None:
        """After Ctrl-C, which may have come in `__enter__` or `__exit__` with the lock held."""
        with contextlib.suppress(RuntimeError):
            self._lock.release()

    def now(self) -> int:
        return time.perf_counter_ns() if self._clock is None else self._clock()

    def __iter__(self) -> Iterator[Meeting]:
        return iter(list(self._meetings.values()))

    def find(self, key: str, number: int) -> Meeting | None:
        """Needs no lock."""
        return self._meetings.get((key, number))

    def meeting(self, channel: Channel, number: int) -> Meeting:
        meeting = self._meetings.get((channel.key, number))
        if meeting is None:
            self._orders += 1
            meeting = Meeting(channel, number, self._orders)
            self._meetings[channel.key, number] = meeting
            if self._departed:
                self._excuse_departed(meeting, None)
            if self._broken and (report := self._broken.get(channel.group)):
                text = f"The group can't be used, since an earlier call timed out:\n{report}"
                meeting.verdict = BrokenGroupError, text
        return meeting

    def join(self, part: Part, entry: Entry) -> Meeting:
        ticket = part.ticket
        ticket.used = True
        meeting = self.meeting(ticket.channel, ticket.number)
        if not meeting.parts:
            meeting.since = self.now()
            self.waiting[meeting] = None
        meeting.parts[ticket.seat] = part
        self.enter(meeting, ticket.seat, entry)
        return meeting

    def withdraw(self, ticket: Ticket, entry: Entry) -> Meeting | None:
        """Enter an excuse, unless the ticket has been used and its part is no longer waiting."""
        if ticket.used:
            meeting = self.find(ticket.channel.key, ticket.number)
            if meeting is None or meeting.parts.pop(ticket.seat, None) is None:
                return None
        else:
            ticket.used = True
            meeting = self.meeting(ticket.channel, ticket.number)
        self.enter(meeting, ticket.seat, entry)
        return meeting

    def enter(self, meeting: Meeting, seat: int, entry: Entry) -> None:
        meeting.entries[seat] = entry
        if meeting.expected:
            meeting.expected.pop(seat, None)
        if entry.excuse:
            meeting.excused = True
        if meeting.excused or meeting.verdict:
            self._dismiss(meeting)

    def close(self, meeting: Meeting) -> list[Part]:
        """Take out a full meeting. Its parts are now the caller's to finish."""
        del self.waiting[meeting]
        del self._meetings[meeting.channel.key, meeting.number]
        parts, meeting.parts = meeting.parts, {}
        return list(parts.values()) if len(parts) == 1 else [parts[at] for at in sorted(parts)]

    def fail(self, meeting: Meeting, verdict: Verdict) -> None:
        """Fail its parts, and those that are yet to come."""
        meeting.verdict = meeting.verdict or verdict
        self._dismiss(meeting)

    def overdue(self, seconds: float) -> list[Meeting]:
        """The meetings that have kept a part waiting for this long."""
        since = self.now() - seconds * 1e9
        found = []
        for meeting in self.waiting:
            if meeting.since > since:
                break
            found.append(meeting)
        return found

    def is_broken(self, group: str) -> bool:
        return group in self._broken

    def break_group(self, group: str, report: str) -> None:
        self._broken.setdefault(group, report)
        for meeting in self:
            if meeting.channel.group == group:
                self.fail(meeting, (DeadlockError, report))

    def depart(self, rank: int, taken: Taken, excuse: str) -> list[Meeting]:
        """`rank` will take no more tickets than these. Returns the meetings that it now misses."""
        self._departed[rank] = taken, excuse
        missed = [meeting for meeting in self if self._excuse_departed(meeting, rank)]
        for meeting in missed:
            self._dismiss(meeting)
        return missed

    def _excuse_departed(self, meeting: Meeting, only: int | None) -> bool:
        channel, found = meeting.channel, False
        for seat, rank in enumerate(channel.members):
            if rank in self._departed and only in (None, rank) and seat not in meeting.entries:
                taken, excuse = self._departed[rank]
                if meeting.number >= taken.get((channel.key, seat), 0):
                    meeting.entries[seat] = Entry(None, "", excuse)
                    meeting.excused = found = True
        return found

    def _dismiss(self, meeting: Meeting) -> None:
        """Fail the parts of a meeting that can't take place, and forget it once all have come."""
        if meeting.parts:
            verdict = meeting.verdict or (
                peer_failed,
                reports.absence(meeting.channel, meeting.number, meeting.entries),
            )
            self._failed += [(part, verdict) for part in meeting.parts.values()]
            meeting.parts = {}  # Whoever has the old ones can still finish them after Ctrl-C.
        self.waiting.pop(meeting, None)
        if meeting.is_full():
            self._meetings.pop((meeting.channel.key, meeting.number), None)

    def keeps_waiting(self, ticket: Ticket) -> Meeting | None:
        """The meeting, if the ticket's part is waiting in it. Needs no lock."""
        meeting = self.find(ticket.channel.key, ticket.number)
        if meeting is None or meeting not in self.waiting or ticket.seat not in meeting.entries:
            return None
        return meeting

    def status(self, ticket: Ticket) -> str | None:
        """Needs no lock."""
        meeting = self.keeps_waiting(ticket)
        if meeting is None or not (missing := meeting.missing()):
            return None
        return f"waits for {reports.name_ranks(missing)} to join {meeting.title}"
