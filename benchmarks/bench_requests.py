"""What a trace costs a service, and reading one of 10,000 requests."""

import asyncio
import contextlib
import itertools
import json
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import anyio
import numpy as np
import trio
from bench_traces import viewing
from harness import Row, cost, duration, interleave, median_round, timed

import millstream as ms
from millstream.streams.loop.bridge import Bridge

ROUNDS = {40: 2000, 1: 500}  # The requests in one, by the number of clients.
BODY = json.dumps({"features": list(range(64))})


async def rows():
    loops = {"asyncio": ("asyncio", {}), "uvloop": ("asyncio", {"use_uvloop": True})}
    for name, (backend, options) in {**loops, "trio": ("trio", {})}.items():

        def run(name=name, backend=backend, options=options):
            return anyio.run(recording, name, backend=backend, backend_options=options)

        for row in await trio.to_thread.run_sync(run):
            yield row
    trace = await trio.to_thread.run_sync(asyncio.run, many_requests())
    yield Row("the summary of 10,000 requests", await timed(trace.summary), "s")
    if shutil.which("chromium"):
        with tempfile.TemporaryDirectory() as folder:
            for row in await trio.to_thread.run_sync(
                viewing, Path(folder), trace, "10,000 requests"
            ):
                yield row


@contextlib.asynccontextmanager
async def service():
    """Gives a function that serves a round of small requests: each is parsed, and then batched."""
    async with ms.open_device() as device:
        parsing, numbers = device.queue("parse", concurrency=2), itertools.count()
        weights = np.ones((64, 8))
        score = device.stream("model").batched(lambda rows: np.array(rows) @ weights, max_size=16)

        async def client(requests):
            for _ in range(requests):
                with ms.span(f"request {next(numbers)}"):
                    query = await parsing.run(json.loads, BODY)
                    json.dumps((await score(query["features"])).tolist())

        async def serve(clients):
            async with anyio.create_task_group() as group:
                for _ in range(clients):
                    group.start_soon(client, ROUNDS[clients] // clients)

        yield serve


async def recording(loop):
    async with service() as serve:

        def traced(clients, watch=Bridge.watch_for_stalls):
            async def run():
                # Both sides are patched, since that alone slows the bridge's methods a little.
                with mock.patch.object(Bridge, "watch_for_stalls", watch), ms.trace(last=5000):
                    return await timed(lambda: serve(clients))

            return run

        found = []
        for clients, requests in ROUNDS.items():
            both = traced(clients), traced(clients, lambda *_: None)
            watched, blind = median_round(*await interleave(*both, rounds=101))
            detail = f"{duration(watched, requests)} against {duration(blind, requests)} a request"
            work, lost = (
                f"watching the loop, {loop}, {clients} at once",
                100 * (1 - blind / watched),
            )
            found.append(Row(work, lost, "% of throughput", detail, ceiling=2))
        work, plain = f"the whole trace, {loop}", lambda: serve(40)
        return [*found, await cost(work, traced(40), plain, baseline_name="off", per=ROUNDS[40])]


async def many_requests():
    async with service() as serve:
        with ms.trace() as trace:
            for _ in range(5):
                await serve(40)
                time.sleep(0.06)  # A stall to draw.
    return trace
