"""The book of collectives that are gathering: who has come, who won't, and for how long.

Every transport keeps one. In one process all ranks write in it. Between processes, each rank has
its own and enters its peers' messages. Nothing here moves data.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from millstream.kernels.collectives.core import Channel, Part, Ticket
from millstream.kernels.collectives.membership import Taken
from millstream.scheduler.transports.reports import Entry
from millstream.streams.engine.core import Node

_Verdict: TypeAlias = tuple[Callable[[str], Exception], str]
"""An error, of which each part gets a copy of its own."""

NEARLY: float
"""When one call times out, so do others that have waited this share of the time. Ranks that wait
for each other then all get the same error, rather than the later one an effect of the earlier."""

class Meeting:
    """All ranks' calls of one number on one channel. The mappings are by seat."""

    channel: Channel
    number: int
    order: int  # Among the book's meetings, by when it was first heard of.
    entries: dict[int, Entry]
    expected: dict[int, Node]  # Submitted, but not yet posted.

    # The rest may be read only under the book, or once it has been closed.
    parts: dict[int, Part]  # This process's, while they wait.
    verdict: _Verdict | None
    since: int  # When the first of its parts began to wait.
    state: Any  # The transport's own.
    def is_full(self) -> bool: ...
    @property
    def title(self) -> str: ...
    def missing(self) -> list[int]: ...

class Book:
    """Its methods are called inside `with book:`, at whose end the parts that failed are told."""

    waiting: dict[Meeting, None]  # Those with parts, the longest waiting first.
    def __init__(self, clock: Callable[[], int] | None) -> None:
        """The clock is in nanoseconds. None stands for `time.perf_counter_ns`."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exc_info: object) -> None: ...
    def let_go(self) -> None:
        """After Ctrl-C, which may have come in `__enter__` or `__exit__` with the lock held."""

    def now(self) -> int: ...
    def __iter__(self) -> Iterator[Meeting]: ...
    def find(self, key: str, number: int) -> Meeting | None:
        """Needs no lock."""

    def meeting(self, channel: Channel, number: int) -> Meeting: ...
    def join(self, part: Part, entry: Entry) -> Meeting: ...
    def withdraw(self, ticket: Ticket, entry: Entry) -> Meeting | None:
        """Enter an excuse, unless the ticket has been used and its part is no longer waiting."""

    def enter(self, meeting: Meeting, seat: int, entry: Entry) -> None: ...
    def close(self, meeting: Meeting) -> list[Part]:
        """Take out a full meeting. Its parts are now the caller's to finish."""

    def fail(self, meeting: Meeting, verdict: _Verdict) -> None:
        """Fail its parts, and those that are yet to come."""

    def overdue(self, seconds: float) -> list[Meeting]:
        """The meetings that have kept a part waiting for this long."""

    def is_broken(self, group: str) -> bool: ...
    def break_group(self, group: str, report: str) -> None: ...
    def depart(self, rank: int, taken: Taken, excuse: str) -> list[Meeting]:
        """`rank` will take no more tickets than these. Returns the meetings that it now misses."""

    def keeps_waiting(self, ticket: Ticket) -> Meeting | None:
        """The meeting, if the ticket's part is waiting in it. Needs no lock."""

    def status(self, ticket: Ticket) -> str | None:
        """Needs no lock."""
