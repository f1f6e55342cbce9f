"""What a collective asks of whatever carries it between ranks.

A rank takes a `Ticket` when it submits, and later either posts a `Part` with it or withdraws it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import attrs
import numpy as np

from millstream.base.sites import Site
from millstream.kernels.collectives.calls import Call, Layouts
from millstream.memory.allocator import Allocator, Array, HostArray
from millstream.streams.dynamic_output import DynamicOutput
from millstream.streams.engine.node import Node

_SMALL_BYTES = 32 << 10


def is_small(call: Call) -> bool:
    """Whether a transport between processes sends the call's inputs along with its description."""
    nbytes = 0
    for layout in call.inputs:
        nbytes += layout.nbytes
    return nbytes <= _SMALL_BYTES


@attrs.frozen(eq=False)
class Channel:
    """Calls that are numbered together: a group's collectives, or its sends between two ranks."""

    key: str  # The same on every rank.
    group: str
    members: tuple[int, ...]  # The world's rank in each seat.
    paired: bool = False


@attrs.define(eq=False)
class Ticket:
    """One rank's place in one collective."""

    channel: Channel
    number: int
    seat: int
    used: bool = False  # Posted or withdrawn. The transport's own.


class Part:
    """A call with its arrays, which a transport sees as flat, contiguous and on the host.

    An output shares no memory with an input, unless it is the very input that it is the result of.
    `done(part, error)` is called on any thread, unless the ticket is withdrawn first. Only Ctrl-C
    can make that happen twice.
    """

    joined: int | None = None  # When the last peer came.
    over = False
    stranded = False  # It has failed, but the transport may yet touch its arrays.

    def __init__(
        self,
        ticket: Ticket,
        call: Call,
        node: Node,
        allocator: Allocator,
        operands: Sequence[Array],
        outs: Sequence[Array | DynamicOutput],
        done: Callable[["Part", BaseException | None], None],
    ) -> None:
        self.ticket = ticket
        self.call = call
        self.node = node
        self.site = node.site
        self.inputs = [allocator.to_host(operand).ravel() for operand in operands]
        self._allocator = allocator
        self._outs = outs
        self._staged: list[tuple[Array, HostArray]] = []
        self._done = done

    def outputs(self, layouts: Layouts) -> list[HostArray]:
        """Where its results go, now that their shapes are known. Raises OutOfMemoryError."""
        arrays = []
        for out, layout in zip(self._outs, layouts, strict=True):
            array = out.allocate(layout, self.site) if isinstance(out, DynamicOutput) else out
            if not (self._allocator.on_host and array.flags.c_contiguous):
                self._staged.append((array, np.empty(layout.shape, layout.dtype)))
                array = self._staged[-1][1]
            arrays.append(array.ravel())
        return arrays

    def finish(self, error: BaseException | None = None) -> None:
        if error is None:
            try:
                for target, values in self._staged:
                    self._allocator.from_host(target, values)
                for out in self._outs:
                    if type(out) is DynamicOutput:
                        out.publish()
            except Exception as storing:
                error = storing
        self.inputs, self._outs, self._staged = [], (), []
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
