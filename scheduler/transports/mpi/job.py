"""The start of a run over MPI."""

from millstream.base.errors import UsageError
from millstream.scheduler.transports.mpi.link import link
from millstream.scheduler.transports.remote.job import RemoteJob, assemble, check_size
from millstream.streams.loop.bridge import Bridge


async def connect(size: int | None, timeout: float, bridge: Bridge) -> RemoteJob:
    ours = link(timeout)
    if ours.in_use:
        raise UsageError("A process can be in one run_ranks() over MPI at a time.")
    ours.in_use = True
    try:
        await assemble(ours.connected, ours.rank, timeout, bridge)
        check_size(size, ours.size, "MPI", "mpiexec -n")
    except BaseException:
        ours.in_use = False
        raise
    ours.run += 1
    return RemoteJob(ours, timeout, bridge)
