"""From a collective's call to its transport, and back.

A rank takes a `Ticket` when it submits, and later either posts a `Part` with it or withdraws it.
"""

from collections.abc import Sequence
from typing import Any

from millstream.base.sites import Site
from millstream.kernels.collectives.calls import Call, Layouts
from millstream.kernels.collectives.membership import Membership
from millstream.kernels.collectives.request import CollectiveRequest, Role
from millstream.memory.allocator import Allocator, Array
from millstream.memory.layout import Layout
from millstream.streams.engine.core import Node
from millstream.streams.task import Task

class Channel:
    """Calls that are numbered together: a group's collectives, or its sends between two ranks."""

    key: str  # The same on every rank.
    group: str
    members: tuple[int, ...]  # The world's rank in each seat.
    paired: bool
    def __init__(
        self, key: str, group: str, members: tuple[int, ...], paired: bool = False
    ) -> None: ...

class Ticket:
    """One rank's place in one collective."""

    channel: Channel
    number: int
    seat: int
    used: bool  # Posted or withdrawn. The transport's own.

def take_ticket(membership: Membership, channel: Channel, seat: int, tickets: list[Ticket]) -> None:
    """Add the next number on a channel. It must be posted or withdrawn, whatever happens."""

class Staging:
    """How a transport sees a device's arrays. This one makes them flat NumPy arrays."""

    on_host: bool
    allocator: Allocator
    def __init__(self, allocator: Allocator) -> None: ...
    def read(self, array: Array, private: bool) -> Array:
        """An input. `private` says that an output overlaps it."""

    def room(self, array: Array, layout: Layout, staged: list[tuple[Array, Array]]) -> Array:
        """Where an output's values go. If not to the output itself, both are added to `staged`."""

    def store(self, array: Array, values: Array) -> None: ...

class Part:
    """A call with its arrays, as its `staging` shows them.

    An output shares no memory with an input, unless it is the very input that it is the result of.
    """

    ticket: Ticket
    call: Call
    node: Node
    site: Site
    staging: Staging
    over: bool

    # The rest is for the one thread that the transport has given the part to.
    inputs: Sequence[Array]
    joined: int | None  # When the last peer came.
    halted: bool  # It has failed, but the transport may yet touch its arrays.
    def outputs(self, layouts: Layouts) -> list[Array]:
        """Where its results go, now that their shapes are known. Raises OutOfMemoryError."""

    def finish(self, error: BaseException | None = None) -> None:
        """From any thread, unless its ticket is withdrawn. Only Ctrl-C can have it called twice."""

class Operation:
    """What a `Participation` needs of one of a communicator's collectives."""

    membership: Membership
    channel: Channel
    def __init__(self, membership: Membership, channel: Channel, seat: int) -> None: ...
    def take(self, keywords: dict[str, Any], tickets: list[Ticket]) -> None:
        """Take a call's numbers, before anything else can go wrong."""

    def refuse(self, keywords: dict[str, Any], site: Site, error: BaseException) -> None:
        """Take the numbers of a call that `error` has kept from being made, and fail its peers."""

    def request(
        self, stream: Any, args: tuple[Any, ...], keywords: dict[str, Any], site: Site
    ) -> tuple[Sequence[Role], CollectiveRequest]:
        """A subclass checks a call here."""

class Participation:
    """A request to take part in a collective. It is checked only once it has taken its number."""

    collective: Operation
    keywords: dict[str, Any]
    def __init__(
        self,
        collective: Operation,
        stream: Any,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        site: Site,
    ) -> None: ...
    def check(self) -> tuple[Sequence[Role], CollectiveRequest]: ...
    def submit(self) -> Task: ...
