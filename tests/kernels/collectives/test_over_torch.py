"""What only `transport="torch"` has: a GPU's path, here on Gloo, and PyTorch's own groups."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest

import millstream as ms
from support import Hold
from support.ranks import in_settings


@in_settings(("nccl", 3))
async def test_all_ranks_issue_in_one_order_whatever_their_streams_and_groups(run):
    from millstream.scheduler.transports.pytorch import nccl

    issued, issue = [], nccl._issue

    def spy(group, calls, *arguments):
        issued.append(calls[0].inputs[0].size)
        issue(group, calls, *arguments)

    async def worker(comm):
        lists = [[0, 1, 2], [0, 1], [1, 2], [2, 0]]
        groups = [comm.subgroup(ranks) for ranks in lists]
        holds, results = [], []
        for length, group in zip(range(1, 25), itertools.cycle(groups)):
            if group is not None:
                holds.append(Hold(stream := comm.device.stream()))
                total = group.all_reduce(np.ones(length), stream=stream)
                results.append((total, [group.size] * length))
        for hold in random.Random(comm.rank).sample(holds, len(holds)):
            hold.release()
        for total, expected in results:
            assert (await total.numpy()).tolist() == expected
        orders = (await comm.all_gather(np.array([issued])).numpy()).tolist()
        for one, other in itertools.combinations(orders, 2):
            shared = [length for length in one if length in other]
            assert len(shared) == 12
            assert shared == [length for length in other if length in one]

    with mock.patch.object(nccl, "_issue", spy):
        await run(worker)


@in_settings(("nccl", 3))
async def test_a_gpus_data_stays_off_the_host_and_on_its_tasks_stream(run):
    async def worker(comm):
        stream, allocator = comm.device.stream(), comm.device.context.allocator
        x = stream.upload(np.arange(7, dtype="float16") * (comm.rank + 1))
        await stream.synchronize()
        calls = [comm.all_reduce, comm.reduce_scatter, comm.all_gather, comm.all_to_all]
        with (
            mock.patch.object(type(allocator), "to_host", side_effect=AssertionError),
            mock.patch.object(type(allocator), "from_host", side_effect=AssertionError),
            mock.patch.object(type(allocator), "ordered", wraps=allocator.ordered) as ordered,
        ):
            results = [await stream.submit(call, x) for call in calls]
        assert [each.args[0].lane for each in ordered.call_args_list] == [stream.lane] * len(calls)
        arrays = [np.arange(7) * (rank + 1) for rank in range(3)]
        shares = [np.array_split(each, 3)[comm.rank] for each in arrays]
        expected = [sum(arrays), sum(shares), np.concatenate(arrays), np.concatenate(shares)]
        for result, values in zip(results, expected, strict=True):
            assert (await result.numpy()).tolist() == values.tolist()

    await run(worker)


@in_settings(("torchrun", 2))
async def test_it_lives_beside_the_programs_own_groups(run):
    import torch
    import torch.distributed as dist

    async def worker(comm):
        x, theirs = np.full(100_000, comm.rank + 1), torch.tensor([comm.rank + 10])
        ours = comm.all_reduce(x) if comm.rank == 0 else None  # The two meet in opposite orders.
        if dist.is_initialized():
            dist.all_reduce(theirs)
            assert theirs.item() == 21
        assert (await (comm.all_reduce(x) if ours is None else ours).numpy() == 3).all()

    await run(worker)
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    try:
        await run(worker)
    finally:
        dist.destroy_process_group()
    await run(worker)


@in_settings(("torchrun", 2))
async def test_a_process_that_gave_up_waiting_for_the_others_can_try_again(run):
    import torch.distributed as dist

    async def worker(comm):
        assert await comm.all_reduce(1).numpy() == 2

    store, rank, _ = next(dist.rendezvous("env://"))
    if rank == 0:
        with pytest.raises(ms.DeadlockError, match="other processes to call run_ranks"):
            await run(worker, timeout=0.05)
        store.set("has given up", "")
    store.wait(["has given up"])
    await run(worker)


@in_settings(("torchrun", 2), ("mpi", 2), ("trio", 2))
async def test_the_kind_of_device_may_name_the_rank_on_its_machine(run):
    from millstream.scheduler import ranks

    kinds, open_device = [], ranks.open_device

    def spy(kind):
        kinds.append(kind)
        return open_device()

    async def worker(comm):
        assert f"gpu:{comm.rank}" in kinds[1:]

    with mock.patch.object(ranks, "open_device", spy):
        await run(worker, device="gpu:{local_rank}")
