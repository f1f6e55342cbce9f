"""Ranks as the processes of an MPI job.

Only MPI's nonblocking sends and receives are used. Its own collectives can't be called off, must be
issued in one order, lack half floats, and leave the order of a reduction to the library.
"""

import os

# Set for each process by MPICH's and Intel's launchers and Slurm's PMI, by PMIx, and by Open MPI.
_LAUNCHER_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


def launched() -> bool:
    """Whether `mpiexec` or its like started this process. It doesn't load MPI."""
    return any(name in os.environ for name in _LAUNCHER_VARIABLES)
