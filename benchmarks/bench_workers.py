"""Calls in two worker processes, and the one-line calls, each beside the usual choice."""

import asyncio
import multiprocessing
import time
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import anyio.to_process
import loky
import numpy as np
import pebble
import pyarrow as pa
import trio
from harness import Row, speedup
from offloaded import count, doubled, doubled_into, same

import millstream as ms

CALLS = 320
WORKERS = 2


async def rows():
    for part in (tiny_calls, large_values, one_line_calls):
        for row in await trio.to_thread.run_sync(asyncio.run, collect(part)):
            yield row


async def collect(part):
    async with ms.open_device() as device:
        queue = device.queue(concurrency=WORKERS, executor="process")
        return [row async for row in part(queue)]


async def repeat(times, call, *args):
    for _ in range(times):
        await call(*args)


def clients(number, call, *args):
    return lambda: asyncio.gather(*[repeat(CALLS // number, call, *args) for _ in range(number)])


def on(executor):
    return lambda *call: asyncio.get_running_loop().run_in_executor(executor, *call)


def standard_pool():
    return ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn"))


async def tiny_calls(queue):
    limiter = anyio.CapacityLimiter(WORKERS)

    def on_anyio(*call):
        return anyio.to_process.run_sync(*call, limiter=limiter)

    with (
        standard_pool() as standard,
        loky.ProcessPoolExecutor(WORKERS) as lokys,
        pebble.ProcessPool(WORKERS, context=multiprocessing.get_context("spawn")) as pebbles,
    ):
        for name, peer, floors in [
            ("anyio.to_process", on_anyio, (1.5, 2)),
            ("ProcessPoolExecutor", on(standard), (2, 1)),
            ("loky", on(lokys), (1, 1)),
            ("pebble", lambda f, *args: asyncio.wrap_future(pebbles.schedule(f, args)), (1, 1)),
        ]:
            for number, floor in zip((1, 32), floors, strict=True):
                yield await speedup(
                    f"tiny calls, {number} at a time",
                    clients(number, queue.run, count, 1),
                    clients(number, peer, count, 1),
                    peer_name=name,
                    floor=floor,
                    per=CALLS,
                )
    in_the_script = types.FunctionType(count.__code__, {"__name__": "__main__"})
    in_the_script.__globals__["count"] = in_the_script
    record = {"id": 7, "tags": ["a", "b"], "at": {"x": 0.5}}
    for work, ours, theirs in [
        ("one client, with a function of the main script", (in_the_script, 1), (count, 1)),
        ("one client, with a small record in and out", (same, record), (same, record)),
    ]:
        yield await speedup(
            work,
            clients(1, queue.run, *ours),
            clients(1, on_anyio, *theirs),
            peer_name="anyio.to_process",
            floor=1,
            per=CALLS,
        )


async def large_values(queue):
    array, data = np.ones(16 << 20, "float32"), bytes(range(256)) * (1 << 17)
    source, target = queue.upload(array), queue.device.empty(array.shape, array.dtype)
    table = pa.table({name: np.arange(1 << 20) for name in "abcd"})
    with standard_pool() as standard:
        for work, ours, theirs, floor in [
            ("32 MB of `bytes` in", (len, data), (len, data), 3),
            ("32 MB of `bytes` in and out", (same, data), (same, data), 3),
            ("a 32 MB Arrow table in and out", (same, table), (same, table), 3),
            (
                "a 64 MB buffer in, and another written",
                (doubled_into, source, ms.writes(target)),
                (doubled, array),
                10,
            ),
            ("a 64 MB buffer in, and an array returned", (doubled, source), (doubled, array), 10),
        ]:
            yield await speedup(
                work,
                lambda ours=ours: queue.run(*ours),
                lambda theirs=theirs: on(standard)(*theirs),
                peer_name="ProcessPoolExecutor",
                floor=floor,
                rounds=7,
            )
    for name, value in [("`bytes`", data * 8), ("an array", np.ones(256 << 20, "uint8"))]:
        await queue.run(same, value)
        gap = await longest_gap(queue.run(same, value))
        yield Row(
            f"the loop's longest pause, with 256 MB of {name} in and out", gap, "ms", ceiling=20
        )
    stream = queue.device.stream()
    yield await speedup(
        "pure-Python work on two processes",
        lambda: asyncio.gather(*[queue.run(count, 500_000) for _ in range(8)]),
        lambda: asyncio.gather(*[stream.run(count, 500_000) for _ in range(8)]),
        peer_name="one thread",
        floor=1.7,
        per=8,
        rounds=11,
    )


async def longest_gap(call):
    task, gaps = asyncio.ensure_future(call), []
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        gaps.append(time.perf_counter() - start)
    task.result()
    return max(gaps) * 1e3


async def one_line_calls(processes):
    queue = processes.device.queue(concurrency=40)  # As that of `to_thread` is.
    for number in (1, 64):
        yield await speedup(
            f"`ms.to_thread`, {number} at a time",
            clients(number, ms.to_thread, abs, 1),
            clients(number, queue.run, abs, 1),
            peer_name="queue.run",
            floor=1,
            per=CALLS,
            rounds=61,
        )

    def all_at_once(executor):
        return lambda: sum(executor.map(abs, range(CALLS)))

    def one_by_one(executor):
        return lambda: sum(executor.submit(abs, number).result() for number in range(CALLS))

    with ms.Executor(4) as ours, ThreadPoolExecutor(4) as theirs:
        for work, use in [("`map`", all_at_once), ("one call at a time", one_by_one)]:
            yield await speedup(
                f"`ms.Executor`, {work}",
                use(ours),
                use(theirs),
                peer_name="ThreadPoolExecutor",
                floor=1,
                per=CALLS,
                rounds=61,
            )
