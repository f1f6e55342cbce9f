"""What a collective asks of whatever carries it between ranks."""

from collections.abc import Iterable
from typing import Protocol

from millstream.base.sites import Site
from millstream.kernels.collectives.calls import Call
from millstream.kernels.collectives.core import Part, Staging, Ticket
from millstream.streams.engine.core import Node


class Transport(Protocol):
    """One rank's end. Its methods may be called from any thread, and none of them waits."""

    rank: int
    size: int

    name: str
    """Of this run of the ranks: the same on all of them."""

    remote: bool
    """Whether data on the move depends on other processes, so that a scope can't wait for it."""

    def staging(self, ticket: Ticket, call: Call) -> Staging:
        """How it wants to see the arrays of this call."""

    def expect(self, ticket: Ticket, node: Node) -> None:
        """`node` has been submitted, and will use the ticket."""

    def post(self, part: Part) -> None:
        """Join the collective, unless the ticket has been withdrawn."""

    def withdraw(self, ticket: Ticket, site: Site, excuse: str) -> bool:
        """Fail the peers, with an excuse like "was cancelled". False if it is too late for that."""

    def awaits(self, ticket: Ticket) -> Iterable[Node]:
        """The tasks in this process that a posted part is waiting to see start."""

    def status(self, ticket: Ticket) -> str | None:
        """Whom a posted part waits for, in words."""
