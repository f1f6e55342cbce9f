"""Each rank reduces its gradient buckets as they become ready, so ranks can pair the wrong ones."""

import numpy as np
import trio

import millstream as ms


def backward(gradient, value):
    gradient[...] = value


def start_backward(dev):
    buckets = [dev.empty(4), dev.empty(4)]
    tasks = [
        dev.stream(f"layer{index}").submit(backward, ms.writes(bucket), index + 1)
        for index, bucket in enumerate(buckets)
    ]
    return buckets, tasks


async def in_completion_order(comm):
    buckets, tasks = start_backward(comm.device)

    async def reduce_when_ready(bucket, task):
        await task
        comm.all_reduce(bucket, out=bucket)

    async with trio.open_nursery() as nursery:
        for bucket, task in zip(buckets, tasks, strict=True):
            nursery.start_soon(reduce_when_ready, bucket, task)
    return [await bucket.numpy() for bucket in buckets]


async def in_fixed_order(comm):
    buckets, _ = start_backward(comm.device)
    for bucket in buckets:
        comm.all_reduce(bucket, out=bucket)  # It waits for the bucket's writer by itself.
    return [await bucket.numpy() for bucket in buckets]


async def check(worker):
    for sums in (await ms.run_ranks(worker, size=2)).values():
        assert np.array_equal(sums, [[2] * 4, [4] * 4])


async def buggy():
    await check(in_completion_order)


async def mended():
    await check(in_fixed_order)


SYMPTOM = AssertionError
