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

CLIENTS = 40
ROUND = 4000  # Requests.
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
    """Gives a function that serves so many small requests: each is parsed, and then batched."""
    async with ms.open_device() as device:
        parsing, numbers = device.queue("parse", concurrency=2), itertools.count()
        weights = np.ones((64, 8))
        score = device.stream("model").batched(lambda rows: np.array(rows) @ weights, max_size=16)

        async def client(requests):
            for _ in range(requests):
                with ms.span(f"request {next(numbers)}"):
                    query = await parsing.run(json.loads, BODY)
                    json.dumps((await score(query["features"])).tolist())

        async def serve(requests):
            async with anyio.create_task_group() as group:
                for _ in range(CLIENTS):
                    group.start_soon(client, requests // CLIENTS)

        yield serve


async def recording(loop):
    async with service() as serve:

        async def plain():
            await serve(ROUND)

        async def traced():
            with ms.trace(last=5000):
                return await timed(plain)

        async def unwatched():
            with mock.patch.object(Bridge, "watch_for_stalls", lambda *_: None):
                return await traced()

        watched, blind = median_round(*await interleave(traced, unwatched, rounds=61))
        detail = f"{duration(watched, ROUND)} against {duration(blind, ROUND)} a request"
        lost = 100 * (1 - blind / watched)
        return [
            Row(f"watching the loop, {loop}", lost, "% of throughput", detail, ceiling=2),
            await cost(f"the whole trace, {loop}", traced, plain, baseline_name="off", per=ROUND),
        ]


async def many_requests():
    async with service() as serve:
        with ms.trace() as trace:
            await serve(5000)
            time.sleep(0.1)  # A stall to draw.
            await serve(5000)
    return trace
