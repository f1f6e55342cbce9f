"""Giving up on peers, after asking them what they are doing."""

import time
from collections.abc import Callable

import attrs

from millstream.scheduler.transports import reports
from millstream.scheduler.transports.meetings import NEARLY, Meeting
from millstream.scheduler.transports.remote.link import Link
from millstream.scheduler.transports.remote.messages import Ask, Tell
from millstream.scheduler.transports.remote.transport import RemoteTransport

_PATIENCE = 1.0  # The seconds that a rank has to answer.
_MOST_DESCRIBED = 7
_NO_ANSWER = "It doesn't answer: it has not reached run_ranks(), or it is frozen."


@attrs.define
class _Inquiry:
    meetings: list[Meeting]
    asked: list[int]
    deadline: float
    streams: dict[int, str]


class Timeouts:
    """For whoever has the poller's turn."""

    def __init__(self, link: Link, transport: RemoteTransport, timeout: float) -> None:
        self.describe: Callable[[], str] = lambda: "Its device is not open yet."
        self._link = link
        self._transport = transport
        self._timeout = timeout
        self._inquiry: _Inquiry | None = None

    def check(self) -> None:
        transport = self._transport
        overdue = time.perf_counter_ns() - self._timeout * 1e9
        for crossing in list(transport.crossings.open.values()):
            if crossing.part is not None and crossing.progressed < overdue:
                streams = {self._link.rank: self.describe()}
                report = self._report(crossing.meeting, crossing.awaited(), streams)
                transport.break_group(crossing.meeting.channel.group, report)
                transport.crossings.strand(crossing, report)
        if self._inquiry is not None:
            self._conclude()
        elif transport.book.waiting:
            self._inquire(self._timeout)

    def on_ask(self, peer: int, meetings: list[tuple[str, int]]) -> None:
        if self._inquiry is None:
            self._inquire(NEARLY * self._timeout)  # First, so that the peer answers before it acts.
        # Its entries may be held up behind a rank that hasn't come, and then it is not to blame.
        joined = [self._transport.repeat(peer, *each) for each in meetings]
        self._link.send([peer], Tell("" if all(joined) else self.describe()))

    def on_tell(self, peer: int, streams: str) -> None:
        if self._inquiry is not None:
            self._inquiry.streams[peer] = streams
            self._conclude()

    def _inquire(self, seconds: float) -> None:
        book, own = self._transport.book, self._link.rank
        with book:
            if not book.overdue(seconds):
                return
            meetings = book.overdue(NEARLY * self._timeout)
        missing: dict[int, list[tuple[str, int]]] = {}
        for meeting in meetings:
            for rank in meeting.missing():
                missing.setdefault(rank, []).append((meeting.channel.key, meeting.number))
        missing.pop(own, None)
        deadline = time.monotonic() + _PATIENCE
        self._inquiry = _Inquiry(meetings, list(missing), deadline, {own: self.describe()})
        for rank, about in missing.items():
            self._link.send([rank], Ask(about))

    def _conclude(self) -> None:
        inquiry = self._inquiry
        assert inquiry is not None
        silent = [rank for rank in inquiry.asked if rank not in inquiry.streams]
        if silent and time.monotonic() < inquiry.deadline:
            return
        self._inquiry = None
        answers = dict.fromkeys(silent, _NO_ANSWER) | inquiry.streams
        for meeting in inquiry.meetings:
            if meeting in self._transport.book.waiting and (missing := meeting.missing()):
                shown = [self._link.rank, *missing[:_MOST_DESCRIBED]]
                streams = {rank: answers[rank] for rank in shown if answers.get(rank)}
                report = self._report(meeting, missing, streams)
                self._transport.break_group(meeting.channel.group, report)

    def _report(self, meeting: Meeting, awaited: list[int], streams: dict[int, str]) -> str:
        return reports.overdue(
            meeting.channel, meeting.number, meeting.entries, awaited, self._timeout, streams
        )
