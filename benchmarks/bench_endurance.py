"""A million requests, and ten thousand streams at once. This suite takes a few minutes."""

import contextlib
import gc
import threading
import time

import numpy as np
import psutil
import trio
from harness import Row

import millstream as ms

REQUESTS = 1_000_000
HANDLERS = 50
STREAMS = 10_000


async def rows():
    threads = threading.active_count()
    async with ms.open_device() as device:
        weights = device.default_stream.upload(np.ones(8))
        await serve(device, weights, range(REQUESTS // 20))
        before, start = resident_mib(), time.perf_counter()
        await serve(device, weights, range(REQUESTS))
        seconds, after = time.perf_counter() - start, resident_mib()
        yield Row(
            f"memory growth over {REQUESTS:,} requests, one in ten failing or cancelled",
            after - before,
            "MiB",
            f"{before:.0f} to {after:.0f} MiB, {seconds / REQUESTS * 1e6:.0f} µs a request",
            ceiling=2,
        )
        yield await many_streams(device, threads)
    left = threading.active_count() - threads + device.statistics().tasks.unfinished
    yield Row("threads and tasks left after closing", left, "in all", ceiling=0)


def resident_mib():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


async def serve(device, weights, numbers):
    remaining = iter(numbers)

    async def handle():
        for number in remaining:
            await request(device, weights, number)

    async with trio.open_nursery() as nursery:
        for _ in range(HANDLERS):
            nursery.start_soon(handle)


async def request(device, weights, number):
    """A kernel and a function, in a scope and on a stream of their own."""
    with trio.CancelScope() as client, contextlib.suppress(ZeroDivisionError):
        async with ms.scope():
            with device.stream() as stream:
                task = stream.submit(share, weights * 2, number % 20)
                if number % 20 == 10:
                    client.cancel()
                await task


def share(x, parts):
    return len(x) // parts


async def many_streams(device, threads_before):
    go, start = trio.Event(), time.perf_counter()
    gate = device.stream().submit(go.wait)
    for _ in range(STREAMS):
        stream = device.stream()
        stream.wait_event(gate)
        stream.submit(time.sleep, 0)
    go.set()
    await device.synchronize()
    return Row(
        f"{STREAMS:,} streams at once",
        threading.active_count() - threads_before,
        "threads",
        f"{time.perf_counter() - start:.2f} s for a task on each",
        ceiling=device.statistics().workers.limit,
    )
