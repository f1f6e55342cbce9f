"""What race checking, exploration and simulation cost."""

import gc
import time
import tracemalloc

import numpy as np
import trio
import trio.testing
from harness import Row, cost, timed
from small_adds import hold

import millstream as ms
from millstream import ops

TASKS = 50
SCHEDULES = 20
LAUNCHES = 5000


async def fifty_sleeps():
    for _ in range(TASKS):
        await trio.sleep(1)


async def fifty_functions():
    async with ms.open_device() as dev:
        streams = [dev.stream() for _ in range(5)]
        tasks = [streams[number % 5].submit(abs, number) for number in range(TASKS)]
        for task in tasks:
            await task


async def fifty_kernels():
    async with ms.open_device() as dev:
        streams = [dev.stream(), dev.stream()]
        x = streams[0].upload(np.ones(16))
        for number in range(TASKS - 2):
            x = ops.add(x, 1, stream=streams[number % 2])
        await x.numpy()


def schedule_cost(work, program):
    def bare():
        for _ in range(SCHEDULES):
            trio.run(fifty_sleeps, clock=trio.testing.MockClock(autojump_threshold=0))

    return cost(
        f"one schedule of {work}",
        lambda: trio.to_thread.run_sync(lambda: ms.testing.explore(program, runs=SCHEDULES)),
        lambda: trio.to_thread.run_sync(bare),
        baseline_name="of trio.run of 50 virtual sleeps",
        ceiling=2,
        per=SCHEDULES,
        rounds=11,
    )


async def one_stream(dev):
    x = dev.zeros(16)
    for _ in range(LAUNCHES):
        x = ops.add(x, x)
    await dev.synchronize()


async def submits(dev):
    stream, x = dev.default_stream, dev.zeros(16)
    for _ in range(LAUNCHES):
        stream.submit(ops.add, x, x, out=x)
    await dev.synchronize()


async def queued(dev):
    x, release = dev.zeros(16), hold(dev.default_stream)
    for _ in range(LAUNCHES):
        ops.add(x, x, out=x)
    release()
    await dev.synchronize()


async def two_streams(dev):
    first, second, x = dev.default_stream, dev.stream(), dev.zeros(16)
    for _ in range(LAUNCHES):
        first, second = second, first
        first.wait_stream(second)
        ops.add(x, x, out=x, stream=first)
    await dev.synchronize()


async def short_lived_streams(dev, count=LAUNCHES):
    main, x = dev.default_stream, dev.zeros(16)
    for number in range(count):
        side = dev.stream()
        side.wait_stream(main)
        ops.add(x, x, out=x, stream=side)
        main.wait_stream(side)
        if number % 1000 == 999:
            await main.synchronize()


def race_checking_cost(work, program):
    async def on(ordering):
        # One device at a time: beside an explicit one, an auto device keeps its waits too.
        async with ms.open_device(ordering=ordering) as dev:
            await dev.default_stream.submit(int)  # Starts a worker.
            return await timed(lambda: program(dev))

    return cost(
        f"race checking, {work}",
        lambda: on("explicit"),
        lambda: on("auto"),
        baseline_name="of auto ordering",
        ceiling=2,
        per=LAUNCHES,
    )


async def bookkeeping():
    async with ms.open_device(ordering="explicit") as dev:
        await short_lived_streams(dev, 1000)
        tracemalloc.start()
        await short_lived_streams(dev, 100_000)
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return Row("race checking, kept after 100,000 short-lived streams", kept / 1024, "KiB")


async def data_parallel_step(comm):
    dev = comm.device
    reductions = dev.stream("reductions")
    x = dev.empty((4096, 16384), "float32")
    for weights in [dev.empty((16384, 16384), "float32") for _ in range(8)]:
        x = ops.relu(x @ weights)
        comm.all_reduce(x.T @ x, stream=reductions)
    await dev.synchronize()


def many_ranks():
    start = time.perf_counter()
    run = ms.testing.simulate(lambda: ms.run_ranks(data_parallel_step, size=1024), shapes_only=True)
    work = "simulating a step of 1,024 ranks with 8 GiB of weights each"
    return Row(work, time.perf_counter() - start, "s", f"{run.elapsed:.3g} s of virtual time")


async def rows():
    yield await schedule_cost("50 functions on 5 streams", fifty_functions)
    yield await schedule_cost("50 chained kernels and copies", fifty_kernels)
    yield await race_checking_cost("launches queued on one stream", queued)
    yield await race_checking_cost("kernel calls on one stream", one_stream)
    yield await race_checking_cost("submits on one stream", submits)
    yield await race_checking_cost("a wait before each launch", two_streams)
    yield await race_checking_cost("a new stream for each launch", short_lived_streams)
    yield await bookkeeping()
    yield many_ranks()
