"""Ranks in one process. It has no thread of its own: the last part to come moves the data.

A cycle needs two ranks to have submitted calls in opposite orders, unless it passes through an
`await`, a queue or another rank's task. So the search for one runs only while there is such a
suspect, and programs that submit alike on every rank never pay for it.
"""

import contextvars
import itertools
from collections.abc import Callable, Iterable, Sequence

from millstream.base.errors import CollectiveError, DeadlockError
from millstream.base.sites import Site
from millstream.kernels.collectives.calls import Call
from millstream.kernels.collectives.core import Part, Staging, Ticket
from millstream.kernels.collectives.membership import Taken
from millstream.scheduler.device import Device
from millstream.scheduler.transports import reports
from millstream.scheduler.transports.exchange import Carrier, Exchange, prepare
from millstream.scheduler.transports.meetings import NEARLY, Book, Meeting
from millstream.scheduler.transports.reports import Entry
from millstream.streams.checks import deadlock
from millstream.streams.engine.core import Node, Observer
from millstream.streams.loop.bridge import Bridge, Flag

_runs = itertools.count(1)
_MOST_DESCRIBED = 8


class Hub(Observer):
    """Where the ranks of one `run_ranks` meet."""

    def __init__(self, size: int, timeout: float, bridge: Bridge) -> None:
        self.name = f"run{next(_runs)}"
        self.size = size
        self.ranks: Sequence[int] = range(size)
        self.on_failure: Callable[[], None] = lambda: None
        self.book = Book(self._now)
        self.suspects: dict[Ticket, None] = {}  # Unused, and taken out of order. Under the book.
        self.carry: Callable[[Exchange], None] = lambda exchange: exchange.carry()
        self._timeout = timeout
        self._bridge = bridge
        self._devices: dict[int, Device] = {}
        self._errors: dict[int, BaseException] = {}
        self._entangled = False  # Whether a task has waited for another device's.
        self._searching = self._timing = self._closed = False
        self._timer: tuple[Callable[[], object], Flag] | None = None  # Its cancel, and its end.

    def attach(self, rank: int, device: Device) -> "LocalTransport":
        engine = device.engine
        self._devices[rank] = device
        self._clock = engine.now
        engine.attach(self)
        if isinstance(engine.executor, Carrier):
            self.carry = engine.executor.carry
        return LocalTransport(self, rank, Staging(device.context.allocator))

    def depart(self, rank: int, taken: Taken) -> None:
        with self.book:
            self.book.depart(rank, taken, "returned without joining")

    def fail(self, rank: int, error: BaseException) -> None:
        self._errors.setdefault(rank, error)

    async def conclude(self, *, interrupted: bool) -> dict[int, BaseException]:
        self._closed = True
        for device in self._devices.values():
            device.engine.detach(self)
        self._devices.clear()
        if self._timer is not None:
            cancel, ended = self._timer
            cancel()
            if not interrupted:
                await self._bridge.wait_shielded(ended)
        return self._errors

    def _now(self) -> int:
        return self._clock()

    def stir(self) -> None:
        """Something has begun to wait, which may have closed a cycle. From any thread."""
        if not self.book.waiting:
            return
        if not self._timing:
            self._timing = True
            self._bridge.post(self._start_timer)
        if (self.suspects or self._entangled or deadlock.any_awaits()) and not self._searching:
            self._searching = True
            self._bridge.post(self._search)

    def blocked(self, node: Node) -> None:
        blocker = node.blocked_by()
        if isinstance(blocker, Node) and blocker.engine is not node.engine:
            self._entangled = True
        self.stir()

    def _search(self) -> None:
        self._searching = False
        book = self.book
        with book:  # No meeting changes meanwhile, so that a cycle found is a true one.
            while cycle := deadlock.find_cycle(
                part.node for each in book.waiting if each.expected for part in each.parts.values()
            ):
                nodes = {node for node, _ in cycle}
                caught = [
                    meeting
                    for meeting in book.waiting
                    if not nodes.isdisjoint(meeting.expected.values())
                    and any(part.node in nodes for part in meeting.parts.values())
                ]
                if not caught:
                    return
                titles = [meeting.title for meeting in caught]
                text = reports.cycle(deadlock.describe_cycle(cycle), titles)
                for meeting in caught:
                    book.fail(meeting, (DeadlockError, text))

    def _start_timer(self) -> None:
        if not self._closed:
            ended = self._bridge.flag()
            cancel = self._bridge.spawn(self._time, contextvars.Context(), lambda *_: ended.set())
            self._timer = cancel, ended

    async def _time(self) -> None:
        """Runs only while parts wait, so that a virtual clock can tell when nothing else will."""
        book, slept_for = self.book, None
        while True:
            with book:
                oldest = next(iter(book.waiting), None)
                if oldest is None:
                    self._timing = False
                    return
                left = self._timeout - (self._now() - oldest.since) / 1e9
                # A simulated device's clock stands still while it has nothing to do.
                if left <= 0 or oldest is slept_for:
                    left = 0
                    self._expire(book.overdue(NEARLY * self._timeout) or [oldest])
                slept_for = oldest
            # A clock in floats may stop a hair short of the time that was asked for.
            await self._bridge.sleep(left + 1e-9 if left > 0 else 0)

    def _expire(self, meetings: Sequence[Meeting]) -> None:
        oldest = {meeting.channel.group: meeting for meeting in reversed(meetings)}
        for group, report in [(group, self._report(each)) for group, each in oldest.items()]:
            self.book.break_group(group, report)

    def _report(self, meeting: Meeting) -> str:
        missing = meeting.missing()
        ranks = list(dict.fromkeys([*missing[: _MOST_DESCRIBED - 1], *meeting.channel.members]))
        devices = self._devices
        streams = {rank: devices[rank].describe() for rank in ranks[:_MOST_DESCRIBED]}
        return reports.overdue(
            meeting.channel, meeting.number, meeting.entries, missing, self._timeout, streams
        )


class LocalTransport:
    remote = False

    def __init__(self, hub: Hub, rank: int, staging: Staging) -> None:
        self.rank = rank
        self.size = hub.size
        self.name = hub.name
        self._hub = hub
        self._staging = staging
        self._book = hub.book
        self._latest = -1  # The highest order among the meetings that this rank has submitted to.

    def staging(self, ticket: Ticket, call: Call) -> Staging:
        return self._staging

    def expect(self, ticket: Ticket, node: Node) -> None:
        try:
            with self._book:
                if ticket.used:
                    return
                meeting = self._book.meeting(ticket.channel, ticket.number)
                meeting.expected[ticket.seat] = node
                if meeting.order <= self._latest or node.lane.track.concurrent:
                    self._hub.suspects[ticket] = None
                self._latest = max(self._latest, meeting.order)
        except BaseException:
            self._book.let_go()
            raise
        self._hub.stir()

    def post(self, part: Part) -> None:
        book, hub, ticket = self._book, self._hub, part.ticket
        gathered: dict[int, Part] | None = None
        exchange = None
        try:
            with book:
                if ticket.used:
                    return
                hub.suspects.pop(ticket, None)
                gathered = book.meeting(ticket.channel, ticket.number).parts
                meeting = book.join(part, Entry(part.call, part.site))
                self._latest = max(self._latest, meeting.order)
                parts = book.close(meeting) if meeting.parts and meeting.is_full() else None
            hub.stir()  # Even if this meeting is complete: the task may have posted to another too.
            if parts is not None and (exchange := prepare(meeting, parts)) is not None:
                hub.carry(exchange)
        except BaseException:
            book.let_go()
            if gathered is not None and not (exchange is not None and exchange.shared):
                self._call_off(part, gathered)
            raise

    def _call_off(self, part: Part, gathered: dict[int, Part]) -> None:
        """Ctrl-C has cut a post short. Fail its parts, whether or not the book still has them."""
        ticket = part.ticket
        with self._book:
            ticket.used = True
            meeting = self._book.find(ticket.channel.key, ticket.number)
            if meeting is not None:
                self._book.enter(meeting, ticket.seat, Entry(None, part.site, "was interrupted"))
        title = reports.title(ticket.channel, ticket.number)
        for each in (part, *gathered.values()):
            each.finish(CollectiveError(f"Rank {self.rank} was interrupted in {title}."))

    def withdraw(self, ticket: Ticket, site: Site, excuse: str) -> bool:
        try:
            with self._book:
                self._hub.suspects.pop(ticket, None)
                return self._book.withdraw(ticket, Entry(None, site, excuse)) is not None
        except BaseException:
            self._book.let_go()
            raise

    def awaits(self, ticket: Ticket) -> Iterable[Node]:
        meeting = self._book.keeps_waiting(ticket)
        return () if meeting is None else list(meeting.expected.values())

    def status(self, ticket: Ticket) -> str | None:
        return self._book.status(ticket)
