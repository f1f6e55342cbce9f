"""One run of the ranks between processes: its start, its timeouts, its failures and its end."""

import time
from collections.abc import Callable
from typing import NamedTuple

from millstream.base.errors import CollectiveError, DeadlockError, UsageError
from millstream.kernels.collectives.core import Staging
from millstream.kernels.collectives.membership import Taken
from millstream.scheduler.device import Device
from millstream.scheduler.transports.remote.crossings import Fabric
from millstream.scheduler.transports.remote.errors import Described, describe, rebuild
from millstream.scheduler.transports.remote.link import GRACE, Link
from millstream.scheduler.transports.remote.messages import Ask, Failed, Left, Tell
from millstream.scheduler.transports.remote.poller import Poller
from millstream.scheduler.transports.remote.timeouts import Timeouts
from millstream.scheduler.transports.remote.transport import RemoteTransport
from millstream.streams.engine.failure import summary
from millstream.streams.loop.bridge import Bridge


class _Failure(NamedTuple):
    late: bool  # Whether its rank already knew of another's.
    time: float
    rank: int
    error: BaseException


async def assemble(all_here: Callable[[], bool], rank: int, timeout: float, bridge: Bridge) -> None:
    """Wait until every process has called `run_ranks`."""
    start = time.monotonic()
    while not all_here():
        waited = time.monotonic() - start
        if waited > timeout:
            raise DeadlockError(
                f"Rank {rank} has waited {timeout:g} s for the job's other processes to "
                "call run_ranks(). Every one of them must."
            )
        await bridge.sleep(min(waited / 8, 0.02))


def check_size(wanted: int | None, size: int, library: str, launcher: str) -> None:
    if wanted not in (None, size):
        raise UsageError(
            f"size={wanted}, but this {library} job has {size}. Start the program with "
            f"`{launcher} {wanted}`, or leave size= out."
        )


def exit_of(rank: int) -> CollectiveError:
    return CollectiveError(f"The process of rank {rank} has exited.")


class RemoteJob:
    def __init__(
        self, link: Link, timeout: float, bridge: Bridge, fabric: Fabric | None = None
    ) -> None:
        self.ranks = [link.rank]
        self.on_failure: Callable[[], None] = lambda: None
        self._link = link
        self._bridge = bridge
        self._poller = Poller(link, fabric, self._labour, self._break_down)
        self._transport = transport = self._poller.transport
        self._crossings = transport.crossings
        self._timeouts = Timeouts(link, transport, timeout)
        self._failures: dict[int, _Failure] = {}
        self._exits_seen = 0
        self._give_up: float | None = None
        self._broken_down = False
        self._over = bridge.flag()
        self._transport.handlers.update(
            {Failed: self._on_failed, Ask: self._timeouts.on_ask, Tell: self._timeouts.on_tell}
        )
        self._poller.start()

    # For the crew, on the loop's thread.

    def attach(self, rank: int, device: Device) -> RemoteTransport:
        self._transport.host = Staging(device.context.allocator)
        self._timeouts.describe = device.describe
        return self._transport

    def depart(self, rank: int, taken: Taken) -> None:
        self._transport.on_left(rank, taken)
        self._link.send(self._link.peers, Left(taken))
        self._poller.ring()

    def fail(self, rank: int, error: BaseException) -> None:
        if rank in self._failures:
            return
        failure = self._failures[rank] = _Failure(bool(self._failures), time.time(), rank, error)
        self._link.send(self._link.peers, Failed(failure.late, failure.time, describe(error)))
        self._poller.ring()

    async def conclude(self, *, interrupted: bool) -> dict[int, BaseException]:
        """Wait for the other ranks to end. Returns all their errors, the earliest first."""
        link = self._link
        if interrupted:
            text = f"run_ranks() was cancelled or interrupted on rank {link.rank}."
            self.fail(link.rank, CollectiveError(text))
        link.say_goodbye()
        self._poller.ending = True
        self._poller.ring()
        try:
            if not self._broken_down:
                await (self._bridge.wait_shielded(self._over) if interrupted else self._over.wait())
        finally:
            self._poller.stop()
            link.release(list(self._crossings.open.values()), broken=self._broken_down)
        failures = sorted(self._failures.values(), key=lambda failure: failure[:3])
        own = self._failures.get(link.rank)
        # All ranks often fail alike, and this rank's copy is the one that has a traceback.
        if own is not None and summary(own.error) == summary(failures[0].error):
            failures.insert(0, own)
        return {failure.rank: failure.error for failure in failures}

    # For the poller.

    def _labour(self) -> bool:
        link = self._link
        progressed = self._crossings.advance(brief=False)
        self._timeouts.check()
        for peer in link.exited[self._exits_seen :]:
            self._exits_seen += 1
            if not link.has_ended_run(peer):
                # Exits go before other failures, and the first may have led to the rest.
                self._note(_Failure(False, self._exits_seen, peer, exit_of(peer)))
        link.flush()
        if self._poller.ending:
            over = link.concluded and not self._crossings.open
            if (self._failures or over) and self._give_up is None:
                self._give_up = time.monotonic() + GRACE
            overdue = self._give_up is not None and time.monotonic() > self._give_up
            if (over and link.wind_up()) or overdue:
                self._poller.ending = False
                self._bridge.post(self._over.set)
        return progressed

    def _on_failed(self, peer: int, late: bool, when: float, error: Described) -> None:
        self._note(_Failure(late, when, peer, rebuild(error, peer)))

    def _note(self, failure: _Failure) -> None:
        self._failures.setdefault(failure.rank, failure)
        self._bridge.post(lambda: self.on_failure())

    def _break_down(self, error: Exception) -> None:
        self._broken_down = True
        wrapped = CollectiveError(f"The {self._link.name!r} transport failed with {summary(error)}")
        wrapped.__cause__ = error
        self._note(_Failure(False, 0, self._link.rank, wrapped))
        self._bridge.post(self._over.set)
