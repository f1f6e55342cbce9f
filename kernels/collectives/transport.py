"""What a collective asks of whatever carries it between ranks.

A rank takes a `Ticket` when it submits, and later either posts a `Part` with it or withdraws it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from millstream.base.sites import Site
from millstream.kernels.collectives.calls import Call, Layouts
from millstream.memory.allocator import Allocator, Array
from millstream.memory.layout import Layout
from millstream.streams.dynamic_output import DynamicOutput
from millstream.streams.engine.core import Node

_SMALL_BYTES = 32 << 10
_SMALL_TOTAL_BYTES = 512 << 10  # Every rank gets all the others' small inputs.


def is_small(call: Call, size: int) -> bool:
    """Whether a transport between processes sends the call's inputs along with its description."""
    nbytes = 0
    for layout in call.inputs:
        nbytes += layout.nbytes
    return nbytes <= _SMALL_BYTES and nbytes * size <= _SMALL_TOTAL_BYTES


class Channel:
    """Calls that are numbered together: a group's collectives, or its sends between two ranks."""

    def __init__(
        self, key: str, group: str, members: tuple[int, ...], paired: bool = False
    ) -> None:
        self.key = key  # The same on every rank.
        self.group = group
        self.members = members  # The world's rank in each seat.
        self.paired = paired


class Ticket:
    """One rank's place in one collective."""

    def __init__(self, channel: Channel, number: int, seat: int) -> None:
        self.channel = channel
        self.number = number
        self.seat = seat
        self.used = False  # Posted or withdrawn. The transport's own.


class Staging:
    """How a transport sees a device's arrays. This one makes them flat NumPy arrays."""

    def __init__(self, allocator: Allocator) -> None:
        self.on_host = True
        self._allocator = allocator
        self._is_numpy = allocator.on_host

    def read(self, array: Array, private: bool) -> Array:
        """An input. `private` says that an output overlaps it."""
        values = array if self._is_numpy else self._allocator.to_host(array)
        return values.flatten() if private else values.ravel()

    def room(self, array: Array, layout: Layout, staged: list[tuple[Array, Array]]) -> Array:
        """Where an output's values go. If not to the output itself, both are added to `staged`."""
        if self._is_numpy and array.flags.c_contiguous:
            return array.ravel()
        values = np.empty(layout.shape, layout.dtype)
        staged.append((array, values))
        return values.ravel()

    def store(self, array: Array, values: Array) -> None:
        self._allocator.from_host(array, values)


class Part:
    """A call with its arrays, as its `staging` shows them.

    An output shares no memory with an input, unless it is the very input that it is the result of.
    `done(part, error)` is called on any thread, unless the ticket is withdrawn first. Only Ctrl-C
    can make that happen twice.
    """

    def __init__(
        self,
        ticket: Ticket,
        call: Call,
        node: Node,
        staging: Staging,
        inputs: Sequence[Array],
        outs: Sequence[Array | DynamicOutput],
        done: Callable[["Part", BaseException | None], None],
    ) -> None:
        self.ticket = ticket
        self.call = call
        self.node = node
        self.site = node.site
        self.staging = staging
        self.over = False
        self._done = done
        # The rest is for the one thread that the transport has given the part to.
        self.inputs = inputs
        self.joined: int | None = None  # When the last peer came.
        self.halted = False  # It has failed, but the transport may yet touch its arrays.
        self._outs = outs
        self._staged: list[tuple[Array, Array]] = []

    def outputs(self, layouts: Layouts) -> list[Array]:
        """Where its results go, now that their shapes are known. Raises OutOfMemoryError."""
        arrays = []
        for position, layout in enumerate(layouts):
            out = self._outs[position]
            array = out.allocate(layout, self.site) if type(out) is DynamicOutput else out
            arrays.append(self.staging.room(array, layout, self._staged))
        return arrays

    def finish(self, error: BaseException | None = None) -> None:
        if error is None:
            try:
                for array, values in self._staged:
                    self.staging.store(array, values)
                for out in self._outs:
                    if type(out) is DynamicOutput:
                        out.publish()
            except Exception as storing:
                error = storing
        self.inputs = self._outs = ()
        self._staged.clear()
        self.over = True
        self._done(self, error)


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
