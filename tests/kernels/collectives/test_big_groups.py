"""Between processes, the ranks of a big group pass on each other's messages."""

import functools

import numpy as np
import pytest
import trio

import millstream as ms
from support import Hold, eventually
from support.memory_link import Network

TIMEOUT = 60
BIG = 10_007  # Of float32, which is too much to ride along with a description.


def values(rank, length):
    return np.random.default_rng(rank).standard_normal(length).astype("float32")


@functools.cache
def everyone(size, length):
    arrays = [values(rank, length) for rank in range(size)]
    return arrays, functools.reduce(np.add, arrays)


def expected(name, rank, size, length):
    arrays, total = everyone(size, length)
    match name:
        case "reduce" | "gather" if rank:
            return total[:0]
        case "all_reduce" | "reduce":
            return total
        case "all_gather" | "gather":
            return np.concatenate(arrays)
        case "broadcast":
            return arrays[0]
        case "reduce_scatter" | "scatter":
            return np.array_split(arrays[0] if name == "scatter" else total, size)[rank]
    share = np.array_split(np.arange(length), size)[rank]
    return np.concatenate([each[share] for each in arrays])


# Each with the most messages that a rank may send for one hop: its entry, its commitment, and its
# data, of which a piece that wraps round the ring of ranks takes two.
CALLS = [
    ("all_reduce", 8, 1),
    ("all_reduce", BIG, 5),
    ("all_gather", BIG, 4),
    ("reduce", BIG, 4),
    *(
        (name, BIG, 3)
        for name in ("reduce_scatter", "broadcast", "scatter", "gather", "all_to_all")
    ),
]


@pytest.mark.parametrize(("size", "hops"), [(4, 3), (16, 6), (23, 7), (64, 9)])
async def test_a_ranks_messages_grow_with_the_logarithm_of_their_number(size, hops):
    network, counts = Network(size), {call: [] for call in CALLS}
    all_counted = {call: trio.Event() for call in CALLS}

    async def worker(comm):
        link = network.links[comm.rank]
        for call in CALLS:
            (name, length, _), before = call, link.sent
            result = await getattr(comm, name)(values(comm.rank, length)).numpy()
            assert np.array_equal(result, expected(name, comm.rank, size, length)), name
            counts[call].append(link.sent - before)
            if len(counts[call]) == size:
                all_counted[call].set()
            await all_counted[call].wait()

    assert await network.run(worker, timeout=TIMEOUT, workers=1) == [None] * size
    for (name, _, most), sent in counts.items():
        assert hops <= max(sent) <= most * hops, name


async def test_every_rank_gets_the_whole_table_of_a_mismatch():
    async def worker(comm):
        with pytest.raises(ms.CollectiveError, match="disagree on shape") as caught:
            await comm.all_reduce(np.ones(BIG + (comm.rank == 9))).numpy()
        assert await comm.all_reduce(1).numpy() == comm.size
        return str(caught.value)

    (text,) = set(await Network(18).run(worker, timeout=TIMEOUT))
    assert "ranks 0-8, 10-17" in text
    assert f"rank 9            all_reduce(float64[{BIG + 1}]" in text


async def test_a_timeout_blames_only_the_rank_that_is_missing():
    joined = []

    async def worker(comm):
        if comm.rank == 7:
            await Hold(comm.device.stream("loader")).task
        joined.append(comm.rank)
        await eventually(lambda: len(joined) == comm.size - 1)
        await comm.barrier()

    for error in await Network(18).run(worker, timeout=0.5):
        assert isinstance(error, ms.DeadlockError)
        assert "has waited 0.5 s for rank 7." in str(error)
        assert "on stream 'loader' of rank 7" in str(error)


async def test_an_excuse_needs_no_other_rank_to_pass_it_on_and_leaves_no_record():
    told = []

    async def worker(comm):
        if comm.rank == 0:
            with pytest.raises(ms.UsageError):
                comm.all_reduce(1, op="median")
        else:
            await eventually(lambda: len(told) == comm.size - 1 - comm.rank)  # The last goes first.
            with pytest.raises(ms.CollectiveError, match="without rank 0"):
                await comm.all_reduce(1).numpy()
            told.append(comm.rank)
        await comm.barrier()
        return list(comm._membership.transport.book)

    assert await Network(18).run(worker, timeout=TIMEOUT) == [[]] * 18


async def test_a_rank_that_has_returned_still_passes_on_the_others_entries():
    async def worker(comm):
        if comm.rank != 3:
            with pytest.raises(ms.CollectiveError, match="returned without joining"):
                await comm.barrier()
            await eventually(lambda: not list(comm._membership.transport.book))

    assert await Network(18).run(worker, timeout=TIMEOUT) == [None] * 18
