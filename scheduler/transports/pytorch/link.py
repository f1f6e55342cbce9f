"""The link over Gloo, for one run. Gloo moves data on a thread of its own, and ours only wait."""

import datetime
import functools
import struct
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
import torch
import torch.distributed as dist

from millstream.memory.allocator import HostArray, Span
from millstream.scheduler.transports.pytorch.waiters import Waiters
from millstream.scheduler.transports.remote.link import Finished, Link, Request

# Tags. A receive needs its room in advance, so a long message has its rest sent after it.
_MESSAGES, _RESTS, _ALIVE, _PROBES = range(4)
_PREFIX = struct.Struct("<qq")  # The sender and the message's length. Its last one is empty.
_FRAME_BYTES = 64 << 10
_BLOCK_BYTES = 16 << 20  # Each step of a flow passes through several threads.
_MOST_UNCHECKED = 64  # Sends of messages, which are waited for only to free their memory.

# A wait that times out closes all of the group's connections, so timeouts are left to the job.
_FOR_EVER = datetime.timedelta(days=36_500)
_LEAST_CONNECT_SECONDS = 60.0

# Destroying a group resets its connections, which a slower peer may still be reading. So the latest
# run's is kept until the next, and one that is stuck for good.
_latest: list[object] = []
_stuck: list[object] = []


def as_timeout(seconds: float) -> datetime.timedelta:
    longest = _FOR_EVER.total_seconds()
    return datetime.timedelta(seconds=min(max(seconds, _LEAST_CONNECT_SECONDS), longest))


class GlooLink(Link):
    def __init__(self, store: object, rank: int, size: int, run: int, timeout: float) -> None:
        super().__init__("torch", rank, size, run, polled=False, block_bytes=_BLOCK_BYTES)
        self._group = dist.ProcessGroupGloo(store, rank, size, as_timeout(timeout))
        _latest[:] = [self._group]
        self.waiters = Waiters(lambda: self.on_news())
        self._inbox: deque[tuple[int, bytearray]] = deque()
        self._lost: deque[int] = deque()  # Peers whose connection has failed.
        self._unchecked: list[Request] = []
        self._listener: Future[object] = Future()
        self._hung_up = not self.peers

    def listen(self) -> None:
        if self.peers:
            # A receive from any rank doesn't notice that one has died. So each watches the next.
            self.watch([self.get(np.empty(1, "uint8"), (self.rank + 1) % self.size, _ALIVE)])
            self._listener = self.waiters.start(self._listen)

    def _listen(self) -> None:
        frame = bytearray(_FRAME_BYTES)
        tensors, talking = [torch.frombuffer(frame, dtype=torch.uint8)], len(self.peers)
        receiving = self._group.recv_anysource(tensors, _MESSAGES)
        while talking:
            receiving.wait(_FOR_EVER)
            peer, length = _PREFIX.unpack_from(frame)
            data = frame[_PREFIX.size : _PREFIX.size + length]
            if length > len(data):
                rest = np.empty(length - len(data), "uint8")
                if self._wait([self.get(rest, peer, _RESTS)]):
                    data += rest.data
            talking -= not length
            if talking:
                receiving = self._group.recv_anysource(tensors, _MESSAGES)
            if 0 < length == len(data):
                self._inbox.append((peer, data))
                self.on_news()

    def _transmit(self, data: bytes, peer: int) -> None:
        if self._hung_up:
            return
        framed = np.frombuffer(bytearray(_PREFIX.pack(self.rank, len(data))) + data, "uint8")
        self._unchecked.append(self.put(framed[:_FRAME_BYTES], peer, _MESSAGES))
        if len(framed) > _FRAME_BYTES:
            self._unchecked.append(self.put(framed[_FRAME_BYTES:], peer, _RESTS))
        if len(self._unchecked) >= _MOST_UNCHECKED:
            self._check_sends()

    def _check_sends(self) -> None:
        self.watch(self._unchecked)
        self._unchecked = []

    def _arrivals(self) -> list[tuple[int, bytearray]]:
        deaf = self._listener.done() and not self.exited and self._listener.exception()
        if deaf:  # A peer has died in mid-message. Gloo says which only by refusing to use it.
            self._unchecked += [
                self.get(np.empty(1, "uint8"), peer, _PROBES) for peer in self.peers
            ]
        while self._lost:
            if (peer := self._lost.popleft()) not in self.exited:
                self.note_exit(peer)
                self.report_exit(peer)
        if deaf and not self.exited:
            raise deaf
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def put(self, array: HostArray, peer: int, tag: int) -> Request:
        if not array.flags.writeable:  # PyTorch warns of these, though a send only reads.
            array = np.asarray(Span(array, array.ctypes.data, array.nbytes, True))
        return self._start(self._group.send, array, peer, tag)

    def get(self, array: HostArray, peer: int, tag: int) -> Request:
        return self._start(self._group.recv, array, peer, tag)

    def _start(self, verb: Callable[..., object], array: HostArray, peer: int, tag: int) -> Request:
        tensor = torch.from_numpy(array.view("uint8"))
        try:
            return peer, verb([tensor], peer, tag)
        except RuntimeError:
            self._lost.append(peer)
            return peer, None

    def watch(self, requests: list[Request]) -> Finished:
        """Those with a peer that has died never finish. The job ends for that peer's exit."""
        if not requests:
            return lambda: True
        waiting = self.waiters.start(functools.partial(self._wait, requests))
        return lambda: waiting.done() and bool(waiting.result())

    def _wait(self, requests: list[Request]) -> bool:
        whole = True
        for peer, work in requests:
            try:
                whole &= work is not None and work.wait(_FOR_EVER)
            except RuntimeError:
                self._lost.append(peer)
                whole = False
        return whole

    def wind_up(self) -> bool:
        if not self._hung_up:
            self.flush()
            for peer in self.peers:
                self._transmit(b"", peer)
            watcher = (self.rank - 1) % self.size
            self._unchecked.append(self.put(np.ones(1, "uint8"), watcher, _ALIVE))
            self._check_sends()
            self._hung_up = True
        return not self.waiters.unfinished or bool(self.exited)

    def release(self, stranded: Sequence[object], *, broken: bool) -> None:
        if not self.waiters.close() or stranded:
            _stuck.append((self, stranded))
