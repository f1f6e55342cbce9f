"""The communicator: one rank's handle on a group, and the collectives that it can join."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from millstream.base.errors import DTypeError, UsageError
from millstream.base.sites import Site, caller
from millstream.base.surface import Public
from millstream.kernels.collectives import calls
from millstream.kernels.collectives.calls import Kind
from millstream.kernels.collectives.core import (
    Channel,
    Operation,
    Participation,
    Ticket,
    take_ticket,
)
from millstream.kernels.collectives.membership import Membership
from millstream.kernels.collectives.request import (
    CollectiveRequest,
    Role,
    as_op,
    as_rank,
)
from millstream.kernels.launch.call import stream_for
from millstream.memory.buffer import Buffer
from millstream.streams.calls.operands import Operands
from millstream.streams.core import Launchable
from millstream.streams.loop.interrupts import uninterrupted
from millstream.streams.stream import Stream
from millstream.streams.task import Task

WORLD = "world"


class Collective(Operation, Launchable, metaclass=Public):
    """One of a communicator's operations. Call it as a kernel, or pass it to `stream.submit`."""

    def __init__(self, comm: "Communicator", kind: Kind) -> None:
        super().__init__(comm._membership, comm._channel, comm.rank)
        self.name = kind.name
        self._comm = comm
        self._kind = kind
        self._keywords = [
            *(["op"] if kind.reduces else []),
            *(["root"] if kind.from_root or kind.to_root else []),
            *(["counts"] if kind.splits else []),
            *([] if kind is calls.BARRIER else ["out"]),
        ]

    def __call__(self, /, *args: object, stream: Stream | None = None, **keywords: object) -> Any:
        """Submit it, and return its output. One that has none returns its task, to be awaited."""
        task = self.submit_to(stream, args, keywords, caller())
        return task if task.out is None else task.out

    def __repr__(self) -> str:
        return f"<Collective {self.name!r} of {self._comm!r}>"

    @uninterrupted
    def submit_to(
        self, stream: object, args: tuple[object, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        return self.membership.context.take(Participation(self, stream, args, kwargs, site))

    def _roles(self, keywords: dict[str, Any]) -> Sequence[Role]:
        comm, kind = self._comm, self._kind
        op = as_op(keywords.get("op", "sum")) if kind.reduces else None
        root = None
        if kind.from_root or kind.to_root:
            root = as_rank("root", keywords.get("root", 0), comm.size)
        return (Role(kind, comm.rank, comm.size, op, root),)

    def request(
        self, stream: object, args: tuple[object, ...], keywords: dict[str, Any], site: Site
    ) -> tuple[Sequence[Role], CollectiveRequest]:
        context = self.membership.context
        stream = context.current_stream() if stream is None else stream_for(stream)
        if stream.context is not context:
            raise UsageError(
                f"{stream!r} is on {stream.context!r}, but this rank's device is {context!r}. "
                "Use a stream from comm.device."
            )
        for keyword in keywords:
            if keyword not in self._keywords:
                known = ", ".join(f"{each}=" for each in self._keywords) or "no keywords"
                raise DTypeError(f"{self.name} doesn't take {keyword}= here. It takes {known}.")
        if args and self.name in ("barrier", "recv"):
            raise DTypeError(f"{self.name} takes no positional arguments.")
        roles = self._roles(keywords)
        request = CollectiveRequest(self.name, Operands(stream, site))
        request.take_operands(roles[0], args)
        if (out := keywords.get("out")) is not None:
            request.take_outs(out)
        if (counts := keywords.get("counts")) is not None and roles[0].sends:
            request.take_counts(counts, roles[0].size)
        return roles, request


class PointToPoint(Collective):
    """A send, a recv, or both at once."""

    def __init__(self, comm: "Communicator", name: str, ends: Sequence[str]) -> None:
        super().__init__(comm, calls.TRANSFER)
        self.name = name
        self._ends = ends
        self._keywords = [*ends, *(["out"] if "src" in ends else [])]
        self._parts = [Role(calls.TRANSFER, int(end == "src"), 2, root=0) for end in ends]

    def take(self, keywords: dict[str, Any], tickets: list[Ticket]) -> None:
        comm = self._comm
        refusal = None
        for end in self._ends:
            try:
                peer = as_rank(f"{end}=", keywords.get(end), comm.size)
            except UsageError as error:
                refusal = refusal or error  # The other end's peer must still hear of it.
                continue
            source, target = (peer, comm.rank) if end == "src" else (comm.rank, peer)
            take_ticket(self.membership, comm._pair(source, target), int(end == "src"), tickets)
        if refusal is not None:
            raise refusal

    def _roles(self, keywords: dict[str, Any]) -> Sequence[Role]:
        return self._parts


class Communicator:
    """One rank's handle on a group. `ms.run_ranks` gives each worker the one for all ranks.

    Its collectives are called as kernels are: they return at once, take `out=` and `stream=`, and
    can be passed to `stream.submit`. A group's ranks must submit them in the same order.
    """

    def __init__(self, membership: Membership, channel: Channel) -> None:
        self._membership = membership
        self._channel = channel
        self._pairs: dict[tuple[int, int], Channel] = {}
        self.rank = channel.members.index(membership.transport.rank)
        """This rank's place in the group, from 0."""
        self.size = len(channel.members)
        self.device: Any = membership.context.device
        """This rank's own `ms.Device`."""

    @property
    def ranks(self) -> tuple[int, ...]:
        """The group's members, by their ranks among all."""
        return self._channel.members

    @functools.cached_property
    def all_reduce(self) -> Collective:
        """`(x, *more, op="sum")`: every rank gets the reduction. Several buffers go as one call."""
        return Collective(self, calls.ALL_REDUCE)

    @functools.cached_property
    def reduce(self) -> Collective:
        """`(x, *more, op="sum", root=0)`: the root gets the reduction, and the rest no rows."""
        return Collective(self, calls.REDUCE)

    @functools.cached_property
    def reduce_scatter(self) -> Collective:
        """`(x, op="sum", counts=None)`: each rank gets its share of the reduction's rows."""
        return Collective(self, calls.REDUCE_SCATTER)

    @functools.cached_property
    def broadcast(self) -> Collective:
        """`(x, *more, root=0)`: all get the root's `x`. Others pass one like it, or None."""
        return Collective(self, calls.BROADCAST)

    @functools.cached_property
    def scatter(self) -> Collective:
        """`(x, root=0, counts=None)`: each rank gets its share of the rows of the root's `x`."""
        return Collective(self, calls.SCATTER)

    @functools.cached_property
    def all_gather(self) -> Collective:
        """`(x)`: every rank gets all ranks' rows, in rank order."""
        return Collective(self, calls.ALL_GATHER)

    @functools.cached_property
    def gather(self) -> Collective:
        """`(x, root=0)`: the root gets all ranks' rows, and the rest no rows."""
        return Collective(self, calls.GATHER)

    @functools.cached_property
    def all_to_all(self) -> Collective:
        """`(x, counts=None)`: each rank gets its share of every rank's rows, in rank order."""
        return Collective(self, calls.ALL_TO_ALL)

    @functools.cached_property
    def barrier(self) -> Collective:
        """`()`: a task that ends once every rank's has started."""
        return Collective(self, calls.BARRIER)

    @functools.cached_property
    def send(self) -> Collective:
        """`(x, dst=)`: a task that ends once `dst` has received `x`."""
        return PointToPoint(self, "send", ["dst"])

    @functools.cached_property
    def recv(self) -> Collective:
        """`(src=)`: what `src` sends next. Its shape is dynamic, unless it is given `out=`."""
        return PointToPoint(self, "recv", ["src"])

    @functools.cached_property
    def send_recv(self) -> Collective:
        """`(x, dst=, src=)`: a send and a recv at once, so that neither waits for the other."""
        return PointToPoint(self, "send_recv", ["dst", "src"])

    def subgroup(self, ranks: Iterable[int]) -> "Communicator | None":
        """A new group of these ranks, numbered in this order. None for a rank that isn't in it.

        It doesn't wait. Each member must call it with the same list, and the others need not.
        """
        self._membership.context.engine.check_open()
        if not isinstance(ranks, Iterable) or isinstance(ranks, Buffer):
            raise DTypeError(f"subgroup() takes a list of ranks, not {ranks!r}.")
        chosen = [as_rank("Each of subgroup()'s ranks", rank, self.size) for rank in ranks]
        if not chosen or len(set(chosen)) < len(chosen):
            raise UsageError(f"subgroup() needs at least one rank and none twice, unlike {chosen}.")
        if self.rank not in chosen:
            return None
        members = tuple(self.ranks[rank] for rank in chosen)
        name = f"[{runs(members)}]"
        if self._channel.group != WORLD:
            name = f"{self._channel.group}/{name}"
        made = self._membership.groups[name] = self._membership.groups.get(name, 0) + 1
        if made > 1:
            name = f"{name}.{made}"
        return Communicator(self._membership, Channel(name, name, members))

    def __repr__(self) -> str:
        return f"<Communicator, rank {self.rank} of {self.size} in group {self._channel.group}>"

    def _pair(self, source: int, target: int) -> Channel:
        channel = self._pairs.get((source, target))
        if channel is None:
            group, members = self._channel.group, (self.ranks[source], self.ranks[target])
            channel = Channel(f"{group}:{source}>{target}", group, members, paired=True)
            self._pairs[source, target] = channel
        return channel


def world(membership: Membership) -> Communicator:
    members = tuple(range(membership.transport.size))
    return Communicator(membership, Channel(WORLD, WORLD, members))


def runs(ranks: Sequence[int]) -> str:
    """Ranks as in "0, 1, 4-9"."""
    stretches: list[list[int]] = []
    for rank in ranks:
        if stretches and stretches[-1][-1] == rank - 1:
            stretches[-1].append(rank)
        else:
            stretches.append([rank])
    return ", ".join(
        f"{each[0]}-{each[-1]}" if len(each) > 3 else ", ".join(map(str, each))
        for each in stretches
    )
