"""The transport between processes, with all its ranks in this one, and its messages counted."""

import collections
import itertools
import threading
from unittest import mock

import trio

import millstream as ms
from millstream.scheduler.transports.mpi import job
from millstream.scheduler.transports.remote.job import RemoteJob
from millstream.scheduler.transports.remote.link import Link


class MemoryLink(Link):
    def __init__(self, network, rank, size):
        super().__init__("memory", rank, size, 1, polled=False, block_bytes=1 << 20)
        self.sent = 0  # Messages and arrays.
        self._network = network
        self._inbox = collections.deque()

    def _transmit(self, data, peer):
        self.sent += 1
        self._network.links[peer]._inbox.append((self.rank, data))
        self._network.links[peer].on_news()

    def _arrivals(self):
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def put(self, array, peer, tag):
        self.sent += 1
        request = self._network.match((self.rank, peer, tag), 0, array)
        self._network.links[peer].on_news()
        return request

    def get(self, array, peer, tag):
        request = self._network.match((peer, self.rank, tag), 1, array)
        self._network.links[peer].on_news()
        return request

    def watch(self, requests):
        return lambda: all(request.is_set() for request in requests)

    def wind_up(self):
        return True

    def release(self, stranded, *, broken):
        assert not (stranded or broken)


class Network:
    def __init__(self, size):
        self.links = [MemoryLink(self, rank, size) for rank in range(size)]
        self._lock = threading.Lock()
        self._unmatched = collections.defaultdict(lambda: ([], []))  # Sends, and receives.

    def match(self, route, side, array):
        """As with big arrays over MPI, a send is over only once it has been received."""
        request = threading.Event()
        with self._lock:
            sends, receives = sides = self._unmatched[route]
            sides[side].append((array, request))
            if sends and receives:
                (source, sent), (target, received) = sends.pop(0), receives.pop(0)
                assert source.nbytes == target.nbytes
                target.view("uint8")[...] = source.view("uint8")
                sent.set()
                received.set()
        return request

    async def run(self, worker, **options):
        """`ms.run_ranks`, once for each rank. Returns each one's result or error."""
        ranks, outcomes = itertools.count(), []

        async def connect(size, timeout, bridge):
            return RemoteJob(self.links[next(ranks)], timeout, bridge)

        async def process():
            try:
                outcomes.extend((await ms.run_ranks(worker, transport="mpi", **options)).values())
            except Exception as error:
                outcomes.append(error)

        with mock.patch.object(job, "connect", connect):
            async with trio.open_nursery() as nursery:
                for _ in self.links:
                    nursery.start_soon(process)
        return outcomes
