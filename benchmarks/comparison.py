"""Tries what the serving page's table says of each way to offload a call."""

import asyncio
import contextlib
import functools
import logging
import multiprocessing
import os
import sqlite3
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyio
import anyio.to_process
import anyio.to_thread
import loky
import pebble

import millstream as ms


def visit(folder):
    """Leaves a note of how many calls were running as it began."""
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".running"):
        Path(folder, f"{len(list(Path(folder).glob('*.running')))}.seen").touch()
        time.sleep(0.5)


def finish_late(folder):
    time.sleep(1)
    Path(folder, "finished").touch()


def clean_up_late(folder):
    try:
        time.sleep(2)
    finally:
        Path(folder, "cleaned").touch()


def complain():
    logging.getLogger("comparison").warning("From a worker.")


async def most_at_once(call):
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(6):
            with anyio.move_on_after(0.05):
                await call(visit, folder)
        await asyncio.sleep(2)
        return max(int(path.stem) for path in Path(folder).glob("*.seen"))


async def timeout_stops_it(call):
    with tempfile.TemporaryDirectory() as folder:
        with anyio.move_on_after(0.5):
            await call(finish_late, folder)
        await asyncio.sleep(1)
        return not os.listdir(folder)


async def unwinds(call):
    with tempfile.TemporaryDirectory() as folder:
        await call(bool)
        with anyio.move_on_after(0.5):
            await call(clean_up_late, folder)
        await asyncio.sleep(0.5)
        ran = bool(os.listdir(folder))
        await asyncio.sleep(1.5)
        return ran


async def logs_here(call):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("comparison").addHandler(handler)
    await call(complain)
    await asyncio.sleep(0.2)
    return bool(records)


async def takes_a_lambda(call):
    return await call(lambda: True)


async def survives_a_crash(call):
    with contextlib.suppress(Exception):
        await call(os._exit, 1)
    return await call(bool, 1)


async def keeps_to_one_thread(call):
    database = await call(sqlite3.connect, ":memory:")
    await asyncio.gather(*[call(lambda: database.execute("select 1") and None) for _ in range(200)])
    return True


async def report(name, call, *trials):
    await asyncio.gather(call(time.sleep, 0.3), call(time.sleep, 0.3))  # Starts its workers.
    for trial in trials:
        try:
            outcome = await trial(call)
        except Exception as error:
            outcome = type(error).__name__
        print(f"{name:24} {trial.__name__:20} {outcome}", flush=True)


async def main():
    semaphore, limiter = asyncio.Semaphore(2), anyio.CapacityLimiter(2)

    async def to_thread(*call):
        async with semaphore:
            return await asyncio.to_thread(*call)

    of_threads = most_at_once, timeout_stops_it, takes_a_lambda, keeps_to_one_thread
    of_processes = timeout_stops_it, unwinds, takes_a_lambda, logs_here, survives_a_crash
    await report("to_thread and Semaphore", to_thread, *of_threads)
    call = functools.partial(anyio.to_thread.run_sync, abandon_on_cancel=True, limiter=limiter)
    await report("anyio.to_thread", call, *of_threads)
    call = functools.partial(anyio.to_process.run_sync, cancellable=True, limiter=limiter)
    await report("anyio.to_process", call, *of_processes)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        call = functools.partial(asyncio.get_running_loop().run_in_executor, pool)
        await report("ProcessPoolExecutor", call, most_at_once, *of_processes)
    with loky.ProcessPoolExecutor(2) as pool:
        call = functools.partial(asyncio.get_running_loop().run_in_executor, pool)
        await report("loky", call, most_at_once, *of_processes)
    with pebble.ProcessPool(2, context=multiprocessing.get_context("spawn")) as pebbles:

        def call(function, *args):
            return asyncio.wrap_future(pebbles.schedule(function, args))

        await report("pebble", call, *of_processes)
    async with ms.open_device() as device:
        await report("a queue", device.queue(concurrency=2).run, *of_threads[:3])
        await report("a pinned stream", device.stream(pinned=True).run, keeps_to_one_thread)
        queue = device.queue(concurrency=2, executor="process")
        await report("a process queue", queue.run, *of_processes)


if __name__ == "__main__":
    asyncio.run(main())
