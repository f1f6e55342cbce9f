"""Streaming and batching, each beside what an asyncio program would use instead."""

import asyncio
import gc
import json
import time

import psutil
import trio
from harness import Row, cost, speedup
from starlette.concurrency import iterate_in_threadpool

import millstream as ms

ITEMS = 10_000
CLIENTS = 256
MILLION = 1_000_000


async def rows():
    for part in (streaming, searching, flat_memory):
        for row in await trio.to_thread.run_sync(asyncio.run, collect(part)):
            yield row


async def collect(part):
    async with ms.open_device() as device:
        return [row async for row in part(device)]


async def repeat(times, call, *args):
    for _ in range(times):
        await call(*args)


async def streaming(device):
    stream = device.stream()

    async def ours():
        async with stream.iterate(range(ITEMS), ahead=64) as items:
            async for _ in items:
                pass

    async def theirs():
        async for _ in iterate_in_threadpool(range(ITEMS)):
            pass

    yield await speedup(
        f"`iterate` over {ITEMS:,} small items, 64 ahead",
        ours,
        theirs,
        peer_name="Starlette's iterate_in_threadpool",
        floor=3,
        per=ITEMS,
        rounds=5,
    )
    batcher = stream.batched(lambda items: [abs(item) for item in items], max_size=CLIENTS)
    yield await speedup(
        f"`batched`, {CLIENTS} clients, a trivial function",
        lambda: asyncio.gather(*[repeat(20, batcher, 1) for _ in range(CLIENTS)]),
        lambda: asyncio.gather(*[repeat(20, asyncio.to_thread, abs, 1) for _ in range(CLIENTS)]),
        peer_name="asyncio.to_thread for each",
        floor=8,
        per=20 * CLIENTS,
        rounds=11,
    )


async def searching(device):
    stream = device.stream()
    records = [
        {"id": n, "name": f"user {n}", "tags": ["a", "b"], "at": {"x": n / 7, "y": None}}
        for n in range(100_000)
    ]

    async def submit(argument):
        start = time.perf_counter()
        task = stream.submit(len, argument)
        seconds = time.perf_counter() - start
        await task
        return seconds

    yield await speedup(
        "the loop's time to submit 100,000 nested records",
        lambda: submit(records),
        lambda: json.dumps(records),
        peer_name="json.dumps",
        floor=5,
        rounds=11,
    )
    few = records[:10]
    yield await cost(
        "the same with `opaque`",
        lambda: submit(ms.opaque(records)),
        lambda: submit(ms.opaque(few)),
        baseline_name="of 10 records",
        ceiling=1.5,
        rounds=201,
    )


async def flat_memory(device):
    queue = device.queue(concurrency=4)
    batcher = queue.batched(list, max_size=64)

    async def mapped(items):
        async with queue.map(abs, range(items), ahead=64) as results:
            async for _ in results:
                pass

    async def batched(items):
        await asyncio.gather(*[repeat(items // 250, batcher, 1) for _ in range(250)])

    for run, name in ((mapped, "map"), (batched, "batched")):
        await run(MILLION // 20)
        before = resident_mib()
        peak = await peak_during(run(MILLION))
        detail = f"{before:.0f} to at most {peak:.0f} MiB"
        work = f"memory growth over a million items through `{name}`"
        yield Row(work, max(peak - before, 0), "MiB", detail, ceiling=2)


async def peak_during(coroutine):
    task, peak = asyncio.ensure_future(coroutine), 0
    while not task.done():
        await asyncio.wait([task], timeout=0.5)
        peak = max(peak, resident_mib())
    task.result()
    return peak


def resident_mib():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20
