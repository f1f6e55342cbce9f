"""The link over MPI: every call into MPI is made here, by one thread at a time."""

import atexit
import functools
import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from millstream.memory.allocator import HostArray
from millstream.scheduler.transports.remote.link import GRACE, Finished, Link, Request

_MESSAGES = 0  # The tag of all that isn't array data, so that it arrives in the order it was sent.


class MpiLink(Link):
    """It serves all the runs of this process."""

    def __init__(self, mpi: Any) -> None:
        world = mpi.COMM_WORLD
        super().__init__("mpi", world.rank, world.size, 0, polled=True, block_bytes=1 << 20)
        self.in_use = False
        self._mpi = mpi
        # A communicator of its own keeps the program's messages apart from ours.
        self._comm, self._connecting = world.Idup()
        self._stranded: list[object] = []
        self._sending: list[Request] = []  # mpi4py keeps a request's buffer alive.
        self._receiving: dict[int, deque[tuple[Request, bytearray]]] = {}
        self._status = mpi.Status()
        self._probe = functools.partial(self._comm.Improbe, mpi.ANY_SOURCE, _MESSAGES, self._status)
        self._test_all = mpi.Request.Testall
        atexit.register(self._exit, os.getpid())

    def connected(self) -> bool:
        """Whether every process has made its link."""
        if self._connecting is not None and self._connecting.Test():
            self._connecting = None
        return self._connecting is None

    def busy(self) -> bool:
        return bool(self.outbox or self._sending or self._receiving)

    def _transmit(self, data: bytes, peer: int) -> None:
        request = self._comm.Isend(data, peer, _MESSAGES)
        if not request.Test():
            self._sending.append(request)

    def _arrivals(self) -> list[tuple[int, bytearray]]:
        receiving = self._receiving
        if self._sending and self._test_all(self._sending):
            self._sending.clear()
        while (found := self._probe()) is not None:
            peer, data = self._status.source, bytearray(self._status.count)
            request = found.Irecv(data)
            if not receiving and request.Test():
                return [(peer, data)]
            # It is long, or may be behind one that is.
            receiving.setdefault(peer, deque()).append((request, data))
        return self._completed() if receiving else []

    def _completed(self) -> list[tuple[int, bytearray]]:
        arrived, receiving = [], self._receiving
        for peer, pending in list(receiving.items()):
            while pending and pending[0][0].Test():
                arrived.append((peer, pending.popleft()[1]))
            if not pending:
                del receiving[peer]
        return arrived

    def put(self, array: HostArray, peer: int, tag: int) -> Request:
        return self._comm.Isend(array.view("uint8"), peer, tag)

    def get(self, array: HostArray, peer: int, tag: int) -> Request:
        return self._comm.Irecv(array.view("uint8"), peer, tag)

    def watch(self, requests: list[Request]) -> Finished:
        return functools.partial(self._test_all, requests)

    def wind_up(self) -> bool:
        return not self.busy()

    def release(self, stranded: Sequence[object], *, broken: bool) -> None:
        self._stranded += stranded
        self.in_use = broken

    def _exit(self, pid: int) -> None:
        """Tell the peers, or end the whole job if `MPI_Finalize` might wait for ever."""
        if os.getpid() != pid or self._mpi.Is_finalized():
            return
        if not self.in_use and self.connected():
            self._drain()
            # After a crash, the peers may be waiting for this process in MPI calls of their own.
            crashed = hasattr(sys, "last_value")
            if self.concluded and not self._stranded and (self._part_ways() or not crashed):
                return
        from mpi4py.run import set_abort_status

        set_abort_status(1)
        time.sleep(0.1)  # The launcher may drop output that it hasn't passed on by the abort.

    def _drain(self) -> None:
        self.receive()
        while self._comm.Iprobe(self._mpi.ANY_SOURCE, _MESSAGES):
            self.receive()

    def _part_ways(self) -> bool:
        """Wait for the others to exit, so as to leave no message unread. Returns whether they did.

        It doesn't wait for long. If the program has asked mpi4py to abort the job, as `sys.exit(2)`
        does under `python -m mpi4py`, that can't be seen from here and happens only afterwards.
        """
        self.report_exit(self.rank)
        pause, deadline = 0.001, time.monotonic() + GRACE
        while self.busy() or len(self.exited) < len(self.peers):
            if time.monotonic() > deadline:
                return False
            self.run += 1  # So that what is sent for later runs is read, and dropped.
            self.flush()
            self._drain()
            time.sleep(pause := min(2 * pause, 0.05))
        return True
