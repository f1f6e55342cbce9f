"""Two ranks wait on two groups in opposite orders."""

import functools

import numpy as np

import millstream as ms


async def worker(own_group_first, comm):
    groups = [comm, comm.subgroup([0, 1])]
    if own_group_first and comm.rank == 1:
        groups.reverse()
    x = comm.device.default_stream.upload(np.ones(2))
    for group in groups:
        assert (await group.all_reduce(x).numpy()).sum() == 4


async def buggy():
    await ms.run_ranks(functools.partial(worker, True), size=2)


async def mended():
    await ms.run_ranks(functools.partial(worker, False), size=2)


SYMPTOM = ms.DeadlockError
