"""Running one async function as several ranks, each with a device of its own."""

import contextvars
import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeVar

from millstream.base.errors import DTypeError, UsageError
from millstream.base.log import log_error
from millstream.base.options import at_least
from millstream.kernels.collectives.communicator import Communicator, world
from millstream.kernels.collectives.membership import Membership, Taken
from millstream.kernels.collectives.transport import Transport
from millstream.scheduler.device import Device
from millstream.scheduler.open import Opening, open_device
from millstream.scheduler.transports import pytorch
from millstream.scheduler.transports.local import Hub
from millstream.scheduler.transports.mpi import job as mpi
from millstream.scheduler.transports.reports import is_effect
from millstream.streams.core import entered
from millstream.streams.engine.failure import add_note, record_crash, summary
from millstream.streams.engine.work import Kind
from millstream.streams.loop.bridge import Bridge
from millstream.streams.loop.current import current_bridge
from millstream.streams.loop.interrupts import uninterrupted
from millstream.streams.wait import until

Result = TypeVar("Result")
Worker = Callable[[Communicator], Awaitable[Any]]

_USERS_CODE = (Kind.FUNCTION, Kind.BORROW)
# Those of torchrun, Open MPI, MPICH and Slurm.
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)


class Job(Protocol):
    """One run of the ranks over some transport."""

    on_failure: Callable[[], None]
    """Called on the loop when a rank in another process has failed."""

    @property
    def ranks(self) -> Sequence[int]:
        """Those that are in this process."""

    def attach(self, rank: int, device: Device) -> Transport: ...

    def depart(self, rank: int, taken: Taken) -> None:
        """The rank's worker has returned, and it will take no more tickets."""

    def fail(self, rank: int, error: BaseException) -> None: ...

    async def conclude(self, *, interrupted: bool) -> dict[int, BaseException]:
        """This process's ranks have ended. Returns every rank's error, the earliest first."""


async def run_ranks(
    worker: Callable[[Communicator], Awaitable[Result]],
    *,
    size: int | None = None,
    transport: Literal["local", "mpi", "torch"] = "local",
    timeout: float = 300.0,
    device: str = "cpu",
    **options: object,
) -> dict[int, Result]:
    """Run `await worker(comm)` as each rank. Returns the results of this process's ranks, by rank.

    If a rank raises, the others are cancelled, and the first cause is raised here.

    Args:
        size: The number of ranks. Between processes it is the launcher's, and may be left out.
        transport: "local" runs all ranks in this process. "mpi" runs one, under `mpiexec`. So does
            "torch", under `torchrun` or once the program has made its default process group.
        timeout: The seconds that a collective may wait for its peers.
        device: The kind of each rank's device. Any `{rank}` in it is filled in, and so is
            `{local_rank}`, which counts the ranks on this machine.
        options: For `open_device`, on each rank.
    """
    if not callable(worker):
        if inspect.iscoroutine(worker):
            worker.close()
        raise DTypeError(f"run_ranks() takes an async function of a communicator, not {worker!r}.")
    if isinstance(timeout, bool) or not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if transport not in ("local", "mpi", "torch"):
        raise UsageError(f"transport must be 'torch', 'local' or 'mpi', not {transport!r}.")
    if size is not None or transport == "local":
        size = at_least(1, "size, the number of ranks,", size)
    if transport != "local":
        device = _on_this_machine(device)
    _opening(device, 0, options)  # Bad options are no rank's fault.
    bridge = current_bridge()
    await bridge.checkpoint()

    job: Job
    if size is not None and transport == "local":
        job = Hub(size, timeout, bridge)
    elif transport == "mpi":
        job = await mpi.connect(size, timeout, bridge)
    else:
        job = await pytorch.connect(size, timeout, bridge, device)
    crew = Crew(job, bridge)
    interrupted = True
    try:
        await crew.run(worker, {rank: _opening(device, rank, options) for rank in job.ranks})
        interrupted = False
    finally:
        errors = await job.conclude(interrupted=interrupted)
    if errors:
        raise first_cause(errors)
    return {rank: crew.results[rank] for rank in job.ranks}


def _on_this_machine(kind: str) -> str:
    """The kind of device, with the launcher's word for `{local_rank}`."""
    if not (isinstance(kind, str) and "{local_rank}" in kind):
        return kind
    for name in _LOCAL_RANK_VARIABLES:
        if os.environ.get(name, "").isdecimal():
            return kind.replace("{local_rank}", os.environ[name])
    raise UsageError(
        f"Can't fill in {kind!r}: the launcher hasn't said which rank this is on its machine. "
        "Set LOCAL_RANK for each process, or use {rank}."
    )


def _opening(kind: str, rank: int, options: dict[str, Any]) -> Opening:
    known = list(inspect.signature(open_device).parameters)[1:] if options else []
    for name in options:
        if name not in known:
            raise DTypeError(f"run_ranks() has no option {name!r}. A device's are {known}.")
    if isinstance(kind, str):
        kind = kind.replace("{rank}", str(rank)).replace("{local_rank}", str(rank))
    opening = open_device(kind, **options)
    opening.rank = rank
    return opening


def first_cause(errors: dict[int, BaseException]) -> BaseException:
    """Of the ranks' errors, in the order that they came, the first that isn't another's effect."""
    rank = min(errors, key=lambda rank: is_effect(errors[rank]))
    add_note(errors[rank], f"on rank {rank}")
    return errors[rank]


class Crew:
    """The ranks in this process."""

    def __init__(self, job: Job, bridge: Bridge) -> None:
        self.results: dict[int, Any] = {}
        self.errors: dict[int, BaseException] = {}  # In the order that they came.
        self._job = job
        self._bridge = bridge
        self._running: dict[int, Callable[[], object]] = {}  # What cancels each.
        self._memberships: dict[int, Membership] = {}
        self._devices: dict[int, Device] = {}
        self._cancelled: set[int] = set()
        self._over = bridge.flag()
        job.on_failure = self.cancel

    @uninterrupted
    async def run(self, worker: Worker, openings: dict[int, Opening]) -> None:
        """Returns, or is cancelled, only once every rank has ended and closed its device."""
        for rank, opening in openings.items():
            self._running[rank] = self._bridge.spawn(
                functools.partial(self._live, worker, rank, opening),
                contextvars.copy_context(),
                functools.partial(self._ended, rank),
            )
        try:
            await self._over.wait()
        except BaseException as interruption:
            self.cancel()
            if not isinstance(interruption, GeneratorExit):
                await self._bridge.wait_shielded(self._over)
                for rank, error in self.errors.items():
                    if not is_effect(error):
                        log_error("Rank %d failed as it was cancelled.", rank, error=error)
            raise

    def cancel(self) -> None:
        for device in self._devices.values():
            device.engine.asked()
        for rank, cancel in list(self._running.items()):
            # Once is enough, and a rank that has failed is on its way out already.
            if rank not in self._cancelled and rank not in self.errors:
                self._cancelled.add(rank)
                if (membership := self._memberships.get(rank)) is not None:
                    # The cause of it all may be a failure that this rank has yet to await.
                    if (failure := membership.spread) is not None:
                        self._record(rank, failure.retrieve())
                    _settle_echoes(self._devices[rank], self.errors.values())
                cancel()

    def _fail(self, rank: int, error: BaseException) -> None:
        self._record(rank, error)
        self.cancel()

    def _record(self, rank: int, error: BaseException) -> None:
        if rank not in self.errors and rank in self._devices and not is_effect(error):
            record_crash("worker", rank, self._devices[rank].engine.now(), error)
        self._job.fail(rank, self.errors.setdefault(rank, error))

    def _ended(self, rank: int, result: object, error: BaseException | None, stopped: bool) -> None:
        del self._running[rank]
        if error is not None and not _is_cancellation(error):
            self._fail(rank, error)
        elif (error is not None or stopped) and rank not in self._cancelled:
            self._fail(rank, UsageError("The worker was cancelled, and not by run_ranks()."))
        if not self._running:
            self._over.set()

    async def _live(self, worker: Worker, rank: int, opening: Opening) -> None:
        entered.set(None)
        try:
            async with opening as device:
                membership = Membership(self._job.attach(rank, device), device.context)
                self._memberships[rank], self._devices[rank] = membership, device
                try:
                    self.results[rank] = await _call(worker, world(membership))
                    await _submitters_ended(device)
                except BaseException as error:
                    # Before the device closes, which waits for its running threads.
                    if not _is_cancellation(error):
                        self._fail(rank, error)
                    _settle_echoes(device, self.errors.values())
                    raise
                membership.left = True
                self._job.depart(rank, membership.taken)
        except BaseExceptionGroup as group:
            if rank in self.errors or _is_cancellation(group):
                raise
            # These are the failures of its tasks that nothing awaited.
            first = min(group.exceptions, key=is_effect)
            self._fail(rank, first)
            for other in group.exceptions:
                if not (is_effect(other) or summary(other) == summary(first)):
                    log_error("Another task of rank %d failed.", rank, error=other)


async def _call(worker: Worker, comm: Communicator) -> Any:
    running = worker(comm)
    if not inspect.isawaitable(running):
        raise DTypeError(f"run_ranks() takes an async function, but {worker!r} is a plain one.")
    return await running


async def _submitters_ended(device: Device) -> None:
    """Wait until no function or callback is left that could submit a collective."""
    engine = device.engine
    while True:
        nodes = [each for each in engine.unfinished() if not each.dropped]
        engine.bridge.drain()
        nodes += engine.unfinished()
        last = max(
            (each for each in nodes if each.callbacks or each.kind in _USERS_CODE),
            key=lambda node: (not node.dropped, node.id),
            default=None,
        )
        if last is None or last.dropped:
            return
        await until(last, or_dropped=True)


def _settle_echoes(device: Device, errors: Iterable[BaseException]) -> None:
    """Keep a closing device from logging what only repeats, or follows from, a rank's error."""
    told = {summary(error) for error in errors}
    for failure in device.root.failures():
        if is_effect(failure.error) or summary(failure.error) in told:
            failure.retrieve()


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_cancellation, error.exceptions))
    return Bridge.is_cancellation(error)
