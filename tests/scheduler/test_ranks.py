"""What holds with all ranks in one process."""

import numpy as np
import pytest

import millstream as ms
from support import on_each_loop


@pytest.mark.parametrize("length", [4, 1 << 20])
@on_each_loop
async def test_results_come_by_rank(length):
    async def worker(comm):
        return await comm.all_reduce(np.full(length, comm.rank, "float32")).numpy()

    results = await ms.run_ranks(worker, size=4)
    assert list(results) == [0, 1, 2, 3]
    assert all((values == 6).all() for values in results.values())
