"""What the launcher of a job, such as `mpiexec` or `torchrun`, has told this process."""

import os
from typing import Literal, NamedTuple


class Launch(NamedTuple):
    """This process's place in its job."""

    rank: int
    alone: bool  # The job is known to have no other process.
    transport: Literal["mpi", "torch"] | None  # How the processes can meet, if that is known.


def launch() -> Launch | None:
    """None outside a job. Where one launcher has started another, the inner one counts."""
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if rank is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        return Launch(rank, size == 1, "torch")
    if (mpi_rank := _number("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")) is not None:
        size = _number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
        return Launch(mpi_rank, size == 1, "mpi")
    if rank is None or size is None:
        # A batch script has SLURM_PROCID too, but only what `srun` starts is part of a step.
        rank, size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")
    return Launch(rank, False, None) if rank is not None and size and size > 1 else None


def launcher_rank() -> int | None:
    job = launch()
    return None if job is None else job.rank


def _number(*variables: str) -> int | None:
    """The value of the first of these environment variables that holds a number."""
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)
