"""One run of the ranks over MPI: its start, its timeouts, its failures and its end."""

import contextlib
import pickle
import time
from collections.abc import Callable
from typing import NamedTuple

from millstream.base.errors import CollectiveError, DeadlockError, UsageError
from millstream.kernels.collectives.membership import Taken
from millstream.scheduler.device import Device
from millstream.scheduler.transports.mpi.link import GRACE, Link, link
from millstream.scheduler.transports.mpi.poller import Poller
from millstream.scheduler.transports.mpi.timeouts import Timeouts
from millstream.scheduler.transports.mpi.transport import MpiTransport
from millstream.streams.engine.failure import summary
from millstream.streams.loop.bridge import Bridge


class _Failure(NamedTuple):
    late: bool  # Whether its rank already knew of another's.
    time: float
    rank: int
    error: BaseException


async def connect(size: int | None, timeout: float, bridge: Bridge) -> "MpiJob":
    ours = link(timeout)
    if ours.in_use:
        raise UsageError("A process can be in one run_ranks() over MPI at a time.")
    ours.in_use = True
    try:
        start = time.monotonic()
        while not ours.connected():
            waited = time.monotonic() - start
            if waited > timeout:
                raise DeadlockError(
                    f"Rank {ours.rank} has waited {timeout:g} s for the job's other processes to "
                    "call run_ranks(). Every one of them must."
                )
            await bridge.sleep(min(waited / 8, 0.02))
        if size not in (None, ours.size):
            raise UsageError(
                f"size={size}, but this MPI job has {ours.size}. Start the program with "
                f"`mpiexec -n {size}`, or leave size= out."
            )
    except BaseException:
        ours.in_use = False
        raise
    return MpiJob(ours, timeout, bridge)


class MpiJob:
    def __init__(self, link: Link, timeout: float, bridge: Bridge) -> None:
        link.run += 1
        self.ranks = [link.rank]
        self.on_failure: Callable[[], None] = lambda: None
        self._link = link
        self._bridge = bridge
        self._poller = Poller(self, self._break_down)
        self._transport = transport = MpiTransport(link, self._poller.lend_a_hand)
        self._timeouts = Timeouts(link, transport, timeout)
        self._failures: dict[int, _Failure] = {}
        self._exits_seen = 0
        self._give_up: float | None = None
        self._ending = self._broken_down = False
        self._over = bridge.flag()
        self._handlers: dict[str, Callable[..., None]] = {
            "enter": transport.on_enter,
            "retract": transport.on_retract,
            "commit": transport.on_commit,
            "broken": transport.on_broken,
            "left": self._on_left,
            "failed": self._on_failed,
            "ask": self._timeouts.on_ask,
            "tell": self._timeouts.on_tell,
        }
        self._poller.start()

    # For the crew, on the loop's thread.

    def attach(self, rank: int, device: Device) -> MpiTransport:
        self._timeouts.describe = device.describe
        return self._transport

    def depart(self, rank: int, taken: Taken) -> None:
        self._on_left(rank, taken)
        self._link.send(self._link.peers, "left", taken)
        self._poller.ring()

    def fail(self, rank: int, error: BaseException) -> None:
        if rank in self._failures:
            return
        failure = self._failures[rank] = _Failure(bool(self._failures), time.time(), rank, error)
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        self._link.send(self._link.peers, "failed", *failure[:2], pickled, summary(error))
        self._poller.ring()

    async def conclude(self, *, interrupted: bool) -> dict[int, BaseException]:
        """Wait for the other ranks to end. Returns all their errors, the earliest first."""
        link = self._link
        if interrupted:
            text = f"run_ranks() was cancelled or interrupted on rank {link.rank}."
            self.fail(link.rank, CollectiveError(text))
        link.say_goodbye()
        self._ending = True
        self._poller.ring()
        try:
            if not self._broken_down:
                await (self._bridge.wait_shielded(self._over) if interrupted else self._over.wait())
        finally:
            self._poller.stop()
            link.stranded += self._transport.crossings.values()
            link.in_use = self._broken_down
        failures = sorted(self._failures.values(), key=lambda failure: failure[:3])
        own = self._failures.get(link.rank)
        # All ranks often fail alike, and this rank's copy is the one that has a traceback.
        if own is not None and summary(own.error) == summary(failures[0].error):
            failures.insert(0, own)
        return {failure.rank: failure.error for failure in failures}

    # For the poller.

    @property
    def pending(self) -> bool:
        transport = self._transport
        return bool(
            transport.book.waiting or transport.crossings or self._link.busy or self._ending
        )

    @property
    def moving(self) -> bool:
        return bool(self._transport.flowing)

    def converse(self) -> bool:
        link = self._link
        link.flush()
        messages = link.receive()
        for peer, (verb, *arguments) in messages:
            self._handlers[verb](peer, *arguments)
        settled = self._transport.settle()
        if settled or messages:
            link.flush()
            return True
        return False

    def labour(self) -> bool:
        link, transport = self._link, self._transport
        progressed = transport.advance()
        self._timeouts.check()
        for peer in link.exited[self._exits_seen :]:
            self._exits_seen += 1
            if not link.has_ended_run(peer):
                error = CollectiveError(f"The process of rank {peer} has exited.")
                self._note(_Failure(False, 0, peer, error))
        if self._ending:
            if self._failures and self._give_up is None:
                self._give_up = time.monotonic() + GRACE
            quiet = link.concluded and not (link.busy or transport.crossings)
            if quiet or (self._give_up is not None and time.monotonic() > self._give_up):
                self._ending = False
                self._bridge.post(self._over.set)
        return progressed

    def _on_left(self, peer: int, taken: Taken) -> None:
        with self._transport.book:
            self._transport.book.depart(peer, taken, "returned without joining")

    def _on_failed(self, peer: int, late: bool, when: float, pickled: bytes, text: str) -> None:
        try:
            error = pickle.loads(pickled)
        except Exception:  # Not every exception survives the journey.
            error = CollectiveError(f"Rank {peer} raised {text}")
        self._note(_Failure(late, when, peer, error))

    def _note(self, failure: _Failure) -> None:
        self._failures.setdefault(failure.rank, failure)
        self._bridge.post(lambda: self.on_failure())

    def _break_down(self, error: Exception) -> None:
        self._broken_down = True
        wrapped = CollectiveError(f"The MPI transport failed with {summary(error)}")
        wrapped.__cause__ = error
        self._note(_Failure(False, 0, self._link.rank, wrapped))
        self._bridge.post(self._over.set)
