"""What race checking, exploration and simulation cost."""

import asyncio
import functools
import gc
import time
import tracemalloc

import numpy as np
import threadpoolctl
import trio
import trio.testing
from harness import Row, cost, duration, timed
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


async def fifty_clients():
    async def client(number):
        await ms.testing.pause()
        await streams[number % 5].run(abs, number)

    async with ms.open_device() as dev:
        streams = [dev.stream() for _ in range(5)]
        if trio.lowlevel.in_trio_task():
            async with trio.open_nursery() as nursery:
                for number in range(TASKS):
                    nursery.start_soon(client, number)
        else:
            await asyncio.gather(*map(client, range(TASKS)))


def asyncio_cost(work, program):
    def under(loop):
        explore = functools.partial(ms.testing.explore, program, runs=SCHEDULES, loop=loop)
        return lambda: trio.to_thread.run_sync(explore)

    return cost(
        f"one schedule of {work}, under asyncio",
        under("asyncio"),
        under("trio"),
        baseline_name="of one under trio",
        ceiling=1,
        per=SCHEDULES,
        rounds=11,
    )


def decode(seconds):
    time.sleep(seconds)
    return seconds


def store(seconds):
    time.sleep(seconds / 2)


async def decode_and_store(dev):
    decoding, storing = dev.queue(concurrency=2), dev.stream()
    for _ in range(20):
        storing.submit(store, decoding.submit(decode, 0.004))


async def chains_of_kernels(dev):
    for stream in (dev.stream(), dev.stream()):
        x = stream.upload(np.ones((256, 256)) / 256)
        for _ in range(40):
            x = ops.matmul(x, x, stream=stream)


async def prediction(work, submit, workers):
    """The costs are from a run on one worker, and not from the run that is predicted."""

    async def program(workers):
        async with ms.open_device(workers=workers, blas_threads=1) as dev:
            start = time.perf_counter()
            await submit(dev)
            await dev.synchronize()
            return time.perf_counter() - start

    rounds = []
    for _ in range(11):
        with ms.trace() as recorded:
            await program(1)
        real, model = await program(workers), ms.testing.CostModel.from_trace(recorded)
        run = ms.testing.simulate(lambda: program(workers), cost=model, workers=workers)
        rounds.append((run.elapsed / real, run.elapsed, real))
    ratio, predicted, real = sorted(rounds)[len(rounds) // 2]
    error = abs(ratio - 1) * 100
    detail = f"{duration(predicted)} against {duration(real)}"
    return Row(f"predicting {work}, workers={workers}", error, "% off", detail, ceiling=15)


async def functions_on(streams, length):
    async with ms.open_device() as dev:
        for stream in [dev.stream() for _ in range(streams)]:
            for _ in range(length):
                stream.submit(int)


async def independent_kernels():
    async with ms.open_device() as dev:
        for stream in [dev.stream() for _ in range(8)]:
            x = stream.upload(np.ones(4))
            for _ in range(5):
                ops.add(x, x, out=x, stream=stream)


async def one_all_reduce(comm):
    await comm.all_reduce(comm.device.zeros(4)).numpy()


def exhaustive(work, program, ceiling):
    report = ms.testing.explore(program, strategy="exhaustive", runs=5000, isolated_ranks=True)
    runs = report.runs if report.exhausted else float("inf")
    return Row(f"exhaustive search of {work}", runs, "runs", ceiling=ceiling)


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
    yield await asyncio_cost("50 functions on 5 streams", fifty_functions)
    yield await asyncio_cost("50 chained kernels and copies", fifty_kernels)
    yield await asyncio_cost("50 clients", fifty_clients)
    yield exhaustive("two streams of two functions", lambda: functions_on(2, 2), 100)
    yield exhaustive("three streams of one function", lambda: functions_on(3, 1), 100)
    yield exhaustive("eight streams of five kernels", independent_kernels, 100)
    yield exhaustive("an all-reduce of four", lambda: ms.run_ranks(one_all_reduce, size=4), 1000)
    # A simulation computes too, and BLAS's threads would go on spinning into the next real run.
    with threadpoolctl.threadpool_limits(1, "blas"):
        for workers in (1, 2):
            yield await prediction("functions that sleep", decode_and_store, workers)
            yield await prediction("two chains of matmuls", chains_of_kernels, workers)
    yield await race_checking_cost("launches queued on one stream", queued)
    yield await race_checking_cost("kernel calls on one stream", one_stream)
    yield await race_checking_cost("submits on one stream", submits)
    yield await race_checking_cost("a wait before each launch", two_streams)
    yield await race_checking_cost("a new stream for each launch", short_lived_streams)
    yield await bookkeeping()
    yield many_ranks()
