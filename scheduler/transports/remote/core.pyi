"""Agreeing on a call between processes, when all goes well.

Every rank learns every other's entry, passed on in `rounds`, so all come to the same verdict on
their own. A small input rides along, and that is all. Any other call becomes a `Crossing`.
"""

from collections.abc import Callable

from millstream.kernels.collectives.core import Channel, Part, Ticket
from millstream.scheduler.transports.meetings import Book, Meeting
from millstream.scheduler.transports.remote.crossings import Commitments, Crossings
from millstream.scheduler.transports.remote.link import Link
from millstream.scheduler.transports.remote.messages import Word
from millstream.scheduler.transports.reports import Entry

LINGER: float
"""The seconds for which an answer is worth spinning for: a few times what two thread hops take."""

class Line:
    """What a rank keeps for one channel. Under the book."""

    def was_full(self, number: int) -> bool: ...

class Heard:
    """What has come for a meeting, besides its entries."""

    words: dict[int, Word]  # Under the book until it is full. No excuse has one.
    def commitments(self) -> Commitments:
        """For whoever has the poller's turn."""

class Agreement:
    book: Book
    link: Link
    crossings: Crossings
    poll: Callable[[Part | None], None]
    handlers: dict[type, Callable[..., None]]
    """For the messages other than `Enter`, by type. Each takes the sender and the fields."""

    def __init__(
        self, link: Link, crossings: Crossings, poll: Callable[[Part | None], None]
    ) -> None: ...
    def post(self, part: Part) -> None: ...

    # Under the book.

    def line(self, channel: Channel) -> Line: ...
    def heard(self, meeting: Meeting) -> Heard: ...
    def relay(self, meeting: Meeting) -> None:
        """It has a new entry: send the messages that were waiting for that."""

    def excuse(self, ticket: Ticket, entry: Entry) -> None: ...

    # For whoever has the poller's turn.

    def pending(self) -> bool: ...
    def converse(self) -> bool:
        """Send, receive and move all that is quick. Returns whether anything came of it."""

    def help_along(self, part: Part) -> None:
        """Spin until the part is over, for as long as that is likely to be soon."""
