"""This process's connection to the others.

One thread at a time may call in: whichever has the poller's turn. `Link.send` is for any thread.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from millstream.base.errors import QueueFullError
from millstream.memory.allocator import HostArray
from millstream.scheduler.transports.remote.messages import Bye, Exit, Message, decode, encode

Arrival: TypeAlias = tuple[int, int, Message]
"""The sender of a message, the number of the run that it belongs to, and the message."""

Request: TypeAlias = Any
"""The library's record of one send or receive that is under way."""

Finished: TypeAlias = Callable[[], bool]

GRACE = 3.0
"""The seconds that the other ranks have to wind up after a failure."""

FIRST_DATA_TAG = 8  # Those below are each link's own.
_LAST_TAG = 32767  # All that MPI promises.


class Link:
    """A subclass has the calls into one library."""

    def __init__(
        self, name: str, rank: int, size: int, run: int, *, polled: bool, block_bytes: int
    ) -> None:
        self.name = name  # Of the transport, as `run_ranks` takes it.
        self.polled = polled
        """Whether it moves only while it is polled. If not, it calls `on_news` when it has."""
        self.block_bytes = block_bytes
        """How much a group is to reduce at a time, while the next block is on its way."""
        self.rank = rank
        self.size = size
        self.peers = [each for each in range(size) if each != rank]
        self.run = run  # How many runs of the ranks this process has begun.
        self.exited: list[int] = []
        self.on_news: Callable[[], None] = lambda: None
        self._finished = dict.fromkeys(self.peers, 0)  # The last run that each has ended.
        self._early: list[Arrival] = []  # For runs that haven't begun here.
        self.outbox: deque[tuple[Sequence[int], bytes]] = deque()
        self._tags: set[int] = set()
        self._last_tag = _LAST_TAG

    # What each library does in its own way.

    def _transmit(self, data: bytes, peer: int) -> None:
        """Start sending a message. Those from one rank to another arrive in order."""
        raise NotImplementedError

    def _arrivals(self) -> list[tuple[int, bytearray]]:
        """Messages that have come, each with its sender. It is empty only if none has."""
        raise NotImplementedError

    def put(self, array: HostArray, peer: int, tag: int) -> Request:
        """Start sending an array. Those from one rank to another with one tag arrive in order."""
        raise NotImplementedError

    def get(self, array: HostArray, peer: int, tag: int) -> Request:
        raise NotImplementedError

    def watch(self, requests: list[Request]) -> Finished:
        """Returns what tells whether all of them are over."""
        raise NotImplementedError

    def wind_up(self) -> bool:
        """All ranks have ended the run. This is called until it says that nothing is under way."""
        raise NotImplementedError

    def release(self, stranded: Sequence[object], *, broken: bool) -> None:
        """The run is over. The library may yet touch the arrays of the `stranded` transfers."""
        raise NotImplementedError

    def busy(self) -> bool:
        """Whether messages are on their way, and need polling."""
        return bool(self.outbox)

    # Messages.

    @property
    def concluded(self) -> bool:
        """Whether every peer has ended the latest run, or can't be heard from again."""
        return all(self.has_ended_run(peer) or peer in self.exited for peer in self.peers)

    def has_ended_run(self, peer: int) -> bool:
        return self._finished[peer] >= self.run

    def send(self, peers: Sequence[int], message: Message) -> None:
        """Queue a message for the next `flush`."""
        self.outbox.append((peers, encode((self.run, message))))

    def say_goodbye(self) -> None:
        self.send(self.peers, Bye())

    def report_exit(self, rank: int) -> None:
        """Tell the peers that a process, this one or another, won't be heard from again."""
        self.send(self.peers, Exit(rank))

    def note_exit(self, rank: int) -> None:
        if rank != self.rank and rank not in self.exited:
            self.exited.append(rank)

    def flush(self) -> None:
        while self.outbox:
            peers, data = self.outbox.popleft()
            for peer in peers:
                self._transmit(data, peer)

    def receive(self) -> list[Arrival]:
        """The messages that have come for this run."""
        fresh = self._arrivals()
        if not (fresh or self._early):
            return []
        arrived, self._early, current = self._early, [], []
        for peer, data in fresh:
            arrived.append((peer, *decode(data)))
        for arrival in arrived:
            peer, run, message = arrival
            if run > self.run:
                self._early.append(arrival)
            elif type(message) is Bye:
                self._finished[peer] = run
            elif type(message) is Exit:
                self.note_exit(message.rank)
            elif run == self.run:
                current.append(arrival)
        return current

    def take_tag(self) -> int:
        """A tag under which nothing else is being sent to this rank."""
        if len(self._tags) > _LAST_TAG - FIRST_DATA_TAG:
            raise QueueFullError(
                f"{len(self._tags):,} big collectives are moving at once, which is all that the "
                "transport is sure to tell apart. Put them on fewer streams."
            )
        tag = self._last_tag
        while (tag := tag + 1 if tag < _LAST_TAG else FIRST_DATA_TAG) in self._tags:
            pass
        self._tags.add(tag)
        self._last_tag = tag
        return tag

    def free_tag(self, tag: int) -> None:
        self._tags.discard(tag)
