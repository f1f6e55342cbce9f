"""Schedules of version 3 still replay, although threads and sets of tasks have more steps now."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

import millstream as ms

STORED = json.loads((Path(__file__).parent / "fixtures/threads-version-3.json").read_text())


async def on_a_pool(log):
    loop = asyncio.get_running_loop()
    with ThreadPoolExecutor(2) as pool:
        await asyncio.gather(*[loop.run_in_executor(pool, log.append, name) for name in "abcd"])


async def calling_back(log):
    def work():
        loop.call_soon_threadsafe(log.append, "a")
        loop.call_soon_threadsafe(log.append, "aa")
        go.wait()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.1), loop).result()
        log.append("aaa")

    loop, go = asyncio.get_running_loop(), threading.Event()
    calls = asyncio.gather(asyncio.to_thread(work), asyncio.to_thread(time.sleep, 0.001))
    await asyncio.sleep(0.1)
    log.append("go")
    go.set()
    await calls


async def on_anyios_workers(log):
    async def call(name):
        log.append(await anyio.to_thread.run_sync(str, name))
        await anyio.to_thread.run_sync(anyio.from_thread.run_sync, log.append, name * 2)

    await asyncio.gather(call("a"), call("b"))


async def cancelling(log):
    async def child(name):
        try:
            with anyio.CancelScope():
                await anyio.sleep(9)
        finally:
            log.append(name)

    async with anyio.create_task_group() as group:
        for name in "abcd":
            group.start_soon(child, name)
        await ms.testing.pause()
        await anyio.sleep(1)
        group.cancel_scope.cancel()
    tasks = [asyncio.create_task(child(name)) for name in "efghijk"]
    for task in (await asyncio.wait(tasks, timeout=1))[1]:
        task.cancel()
    await asyncio.wait(tasks)


@pytest.mark.parametrize("program", [on_a_pool, calling_back, on_anyios_workers, cancelling])
def test_it_takes_the_steps_that_it_did_and_has_the_same_outcome(program):
    if "gather" in program.__code__.co_names and hasattr(asyncio.tasks, "_discard_awaited_by"):
        pytest.skip("This Python's gather has one more callback than the schedules met.")
    for schedule, outcome in STORED[program.__name__].items():
        log = []
        ms.testing.replay(lambda log=log: program(log), schedule)
        assert " ".join(log) == outcome
