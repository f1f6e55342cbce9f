"""Ranks that submit alike to a queue agree, in whatever order their operands become ready."""

import random

import numpy as np
import pytest

import millstream as ms
from support import Hold, eventually, on_each_loop
from support.calls import values

COUNT = 4


@ms.graph
def doubled_sum(comm, x):
    return comm.all_reduce(x) * 2


CALLS = {
    "all_reduce": (lambda comm, queue, x: queue.submit(comm.all_reduce, x), lambda n: [6 * n]),
    "all_gather": (
        lambda comm, queue, x: queue.submit(comm.all_gather, x),
        lambda n: [n, 2 * n, 3 * n],
    ),
    "graph": (lambda comm, queue, x: queue.submit(doubled_sum, comm, x), lambda n: [12 * n]),
}


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("name", CALLS)
@on_each_loop
async def test_one_that_waits_for_its_peers_keeps_no_other_out(name, concurrency):
    submit, expected = CALLS[name]

    async def worker(comm):
        device = comm.device
        queue = device.queue(concurrency=concurrency)
        operands = [device.stream().upload([n * (comm.rank + 1)]) for n in range(COUNT)]
        holds = [Hold(device.stream(), ms.writes(x)) for x in operands]
        tasks = [submit(comm, queue, x) for x in operands]
        # Each rank begins with a call of its own, which the others come to only later.
        rest = [n for n in range(COUNT) if n != comm.rank]
        holds[comm.rank].release()
        await eventually(lambda: "to join" in device.describe())
        assert await queue.run(abs, -1) == 1
        waiting.append(comm.rank)
        await eventually(lambda: len(waiting) == comm.size)
        for n in random.Random(comm.rank).sample(rest, len(rest)):
            holds[n].release()
        await queue.synchronize()
        return [np.ravel(await values(task.out)).tolist() for task in tasks]

    waiting = []
    for results in (await ms.run_ranks(worker, size=3, timeout=30)).values():
        assert results == [expected(n) for n in range(COUNT)]
