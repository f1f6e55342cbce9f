"""The start of a run over MPI."""

import faulthandler
import functools
import sys

from millstream.base.errors import DeviceError, UsageError
from millstream.scheduler.transports.mpi.link import MpiLink
from millstream.scheduler.transports.remote.job import RemoteJob, assemble, check_size
from millstream.streams.loop.bridge import Bridge

_LEAST_START_SECONDS = 60.0  # Processes start further apart than they meet afterwards.
_MOST_START_SECONDS = 1e6
_STDERR = 2


async def connect(size: int | None, timeout: float, bridge: Bridge) -> RemoteJob:
    ours = _link(timeout)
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


def _link(timeout: float) -> MpiLink:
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
def _wait_for_every_process_to_start_mpi() -> MpiLink:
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
    return MpiLink(MPI)
