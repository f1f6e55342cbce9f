"""What all the communicators of one rank share."""

from collections.abc import Iterable
from typing import TypeAlias

from millstream.kernels.collectives.core import Ticket
from millstream.kernels.collectives.transport import Transport
from millstream.streams.context import DeviceContext
from millstream.streams.engine.core import Node, Outcome
from millstream.streams.engine.failure import Failure, summary

Taken: TypeAlias = dict[tuple[str, int], int]
"""How many tickets a rank has taken, by channel key and seat."""


class Membership:
    def __init__(self, transport: Transport, context: DeviceContext) -> None:
        self.transport = transport
        self.context = context
        self.taken: Taken = {}
        self.groups: dict[str, int] = {}  # How many it has made with each list of ranks.
        self.left = False
        self._let_down: list[Outcome] = []  # Of a task whose failure has failed its peers as well.

    @property
    def spread(self) -> Failure | None:
        """A failure of this rank's that its peers have felt, and that it has not retrieved."""
        for outcome in self._let_down.copy():
            if outcome.failure is not None and not outcome.failure.settled:
                return outcome.failure
        return None

    def withdraw(self, tickets: Iterable[Ticket], node: Node, failure: Failure) -> None:
        """The task that holds these tickets won't use them, because of `failure`."""
        if node.dropped:
            excuse = "was cancelled"
        else:
            excuse = f"failed with {summary(failure.error)}"
            if not failure.excused and node.outcome is not None and self.spread is None:
                self._let_down[:] = [node.outcome]
        for ticket in tickets:
            if not ticket.used:
                self.transport.withdraw(ticket, node.site, excuse)
