"""This process's connection to the others: every call into MPI is made here.

One thread at a time may call in, which is what `MPI_THREAD_SERIALIZED` allows. `Link.send` alone
is for any thread.
"""

import atexit
import faulthandler
import functools
import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from math import inf
from typing import Any, TypeAlias

from millstream.base.errors import DeviceError, QueueFullError
from millstream.memory.allocator import HostArray

Message: TypeAlias = tuple[Any, ...]
"""The number of the run that it belongs to, a verb, and what that verb takes."""

Request: TypeAlias = Any

GRACE = 3.0
"""The seconds that the other ranks have to wind up after a failure."""

_MESSAGES = 0  # The tag of all that isn't array data, so that it arrives in the order it was sent.
_MOST_TAGS = 32767  # All that the standard promises.
_LEAST_START_SECONDS = 60.0  # Processes start further apart than they meet afterwards.
_MOST_START_SECONDS = 1e6
_STDERR = 2
_EXIT = "exit"
_BYE = "bye"


def link(timeout: float) -> "Link":
    """The first call initialises MPI, unless the program has. That waits for all the processes."""
    if "mpi4py.MPI" in sys.modules:
        return _wait_for_every_process_to_start_mpi()
    # If a process has died before it got here, `MPI_Init` never returns, and it holds the GIL. The
    # fault handler's timer needs none. It prints the stack, whose function names say the rest.
    patience = min(max(timeout, _LEAST_START_SECONDS), _MOST_START_SECONDS)
    faulthandler.dump_traceback_later(patience, file=_STDERR, exit=True)
    try:
        return _wait_for_every_process_to_start_mpi()
    finally:
        faulthandler.cancel_dump_traceback_later()


@functools.cache
def _wait_for_every_process_to_start_mpi() -> "Link":
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise DeviceError(
            "transport='mpi' needs mpi4py: pip install 'millstream[mpi]'. MPI itself, with "
            "mpiexec, comes from your system or from: pip install mpich"
        ) from error
    except (OSError, RuntimeError) as error:
        raise DeviceError(
            "transport='mpi' needs an MPI library, and mpi4py can't load one. "
            "Install your system's, or run: pip install mpich"
        ) from error
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise DeviceError("MPI is not running. Call run_ranks() between MPI.Init and MPI.Finalize.")
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise DeviceError(
            "MPI was initialised for one thread, but millstream polls it from a second. "
            "Leave mpi4py.rc.thread_level at 'multiple', or set it to 'serialized'."
        )
    return Link(MPI)


class Link:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        # A communicator of its own keeps the program's messages apart from ours.
        self._comm, self._connecting = mpi.COMM_WORLD.Idup()
        self.rank: int = mpi.COMM_WORLD.Get_rank()
        self.size: int = mpi.COMM_WORLD.Get_size()
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.run = 0  # How many runs of the ranks this process has begun.
        self.in_use = False
        self.exited: list[int] = []
        # Data transfers that outlived their run. MPI may yet touch their arrays.
        self.stranded: list[object] = []
        self._finished = dict.fromkeys(self.peers, 0)  # The last run that each has ended.
        self._early: deque[tuple[int, Message]] = deque()  # For runs that haven't begun here.
        self._outbox: deque[tuple[Iterable[int], bytes]] = deque()
        self._sending: list[Request] = []  # mpi4py keeps a request's buffer alive.
        self._receiving: dict[int, deque[tuple[Request, bytearray]]] = {}
        self._status = mpi.Status()
        self._tags: set[int] = set()
        self._last_tag = 0
        atexit.register(self._exit, os.getpid())

    def connected(self) -> bool:
        """Whether every process has made its link."""
        if self._connecting is not None and self._connecting.Test():
            self._connecting = None
        return self._connecting is None

    @property
    def busy(self) -> bool:
        """Whether messages are on their way, which MPI moves only while it is polled."""
        return bool(self._outbox or self._sending or self._receiving)

    @property
    def concluded(self) -> bool:
        """Whether every peer has ended the latest run, or can't be heard from again."""
        return all(self.has_ended_run(peer) or peer in self.exited for peer in self.peers)

    def has_ended_run(self, peer: int) -> bool:
        return self._finished[peer] >= self.run

    def send(self, peers: Iterable[int], *message: object) -> None:
        """Queue a message for the next `flush`."""
        self._outbox.append((peers, pickle.dumps((self.run, *message), pickle.HIGHEST_PROTOCOL)))

    def say_goodbye(self) -> None:
        self.send(self.peers, _BYE)

    def flush(self) -> None:
        while self._outbox:
            peers, data = self._outbox.popleft()
            for peer in peers:
                self._sending.append(self._comm.Isend(data, peer, _MESSAGES))
        if self._sending and self._mpi.Request.Testall(self._sending):
            self._sending.clear()

    def receive(self) -> list[tuple[int, Message]]:
        """The messages that have come for this run, each with its sender and without its number."""
        status = self._status
        while (found := self._comm.Improbe(self._mpi.ANY_SOURCE, _MESSAGES, status)) is not None:
            data = bytearray(status.Get_count())
            self._receiving.setdefault(status.source, deque()).append((found.Irecv(data), data))
        arrived = []
        if self._early and any(message[0] <= self.run for _, message in self._early):
            arrived, self._early = list(self._early), deque()
        for peer, pending in list(self._receiving.items()):
            while pending and pending[0][0].Test():
                arrived.append((peer, pickle.loads(pending.popleft()[1])))
            if not pending:
                del self._receiving[peer]
        current = []
        for peer, message in arrived:
            if message[0] > self.run:
                self._early.append((peer, message))
            elif message[1] == _BYE:
                self._finished[peer] = message[0]
            elif message[1] == _EXIT:
                self.exited.append(peer)
            elif message[0] == self.run:
                current.append((peer, message[1:]))
        return current

    def take_tag(self) -> int:
        """A tag, and the one after it, under which nothing else is being sent to this rank."""
        if len(self._tags) >= _MOST_TAGS // 2 - 1:
            raise QueueFullError(
                f"{len(self._tags):,} big collectives are moving at once, which is all that MPI is "
                "sure to tell apart. Put them on fewer streams."
            )
        tag = self._last_tag
        while (tag := (tag + 2) % (_MOST_TAGS - 1) or 2) in self._tags:
            pass
        self._tags.add(tag)
        self._last_tag = tag
        return tag

    def free_tag(self, tag: int) -> None:
        self._tags.discard(tag)

    def put(self, array: HostArray, peer: int, tag: int) -> Request:
        return self._comm.Isend([array.view("uint8"), self._mpi.BYTE], peer, tag)

    def get(self, array: HostArray, peer: int, tag: int) -> Request:
        return self._comm.Irecv([array.view("uint8"), self._mpi.BYTE], peer, tag)

    def done(self, requests: Sequence[Request]) -> bool:
        return bool(self._mpi.Request.Testall(requests))

    def _exit(self, pid: int) -> None:
        """Tell the peers, or end the whole job if `MPI_Finalize` might wait for ever."""
        if os.getpid() != pid or self._mpi.Is_finalized():
            return
        if not self.in_use and self.connected():
            self.receive()
            # After a crash, the peers may be waiting for this process in MPI calls of their own.
            crashed = hasattr(sys, "last_value")
            if self.concluded and not self.stranded and self._part_ways(GRACE if crashed else inf):
                return
        from mpi4py.run import set_abort_status

        set_abort_status(1)
        time.sleep(0.1)  # The launcher may drop output that it hasn't passed on by the abort.

    def _part_ways(self, patience: float) -> bool:
        """Wait for the others to exit, as `MPI_Finalize` would, but leave no message unread."""
        self.send(self.peers, _EXIT)
        pause, deadline = 0.001, time.monotonic() + patience
        while self.busy or len(self.exited) < len(self.peers):
            if time.monotonic() > deadline:
                return False
            self.run += 1  # So that what is sent for later runs is read, and dropped.
            self.flush()
            self.receive()
            time.sleep(pause := min(2 * pause, 0.05))
        return True
