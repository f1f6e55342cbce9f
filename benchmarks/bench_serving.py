"""Awaiting one task at a time, BLAS on several streams, and the embedding service under load."""

import asyncio
import contextlib
import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import attrs
import numpy as np
import trio
from harness import Row, cost, median_round, speedup

import millstream as ms
from millstream import ops

HERE = Path(__file__).parent
AWAITS = 300
CLIENTS = 32
ROUNDS = 5
ROUND_SECONDS = 2.0
SERVERS = {
    "millstream": [HERE.parent / "examples" / "serve_embeddings.py", "--port", "0"],
    "batched": [HERE / "numpy_service.py", "batched"],
    "unbatched": [HERE / "numpy_service.py", "unbatched"],
}


async def rows():
    async with ms.open_device() as device:
        for row in await await_rows(device):
            yield row
        yield await blas_row(device)
    yield await trio.to_thread.run_sync(asyncio.run, asyncio_row())
    for row in await service_rows():
        yield row


def one_at_a_time(call, *args):
    async def run():
        for _ in range(AWAITS):
            await call(*args)

    return run


async def await_rows(device):
    stream, values = device.stream(), np.ones(16, "float32")
    x = stream.upload(values)
    peer = one_at_a_time(trio.to_thread.run_sync, np.add, values, values)
    cases = [
        ("await a small built-in kernel", one_at_a_time(stream.submit, ops.add, x, x), 4),
        ("await a plain function", one_at_a_time(stream.run, np.add, values, values), 1.3),
    ]
    return [
        await speedup(work, ours, peer, peer_name="trio.to_thread", floor=floor, per=AWAITS)
        for work, ours, floor in cases
    ]


async def asyncio_row():
    async with ms.open_device() as device:
        call = np.add, np.ones(16, "float32"), np.ones(16, "float32")
        return await speedup(
            "await a plain function, under asyncio",
            one_at_a_time(device.stream().run, *call),
            one_at_a_time(asyncio.get_running_loop().run_in_executor, None, *call),
            peer_name="run_in_executor",
            floor=1,
            per=AWAITS,
        )


async def blas_row(device):
    x = device.default_stream.upload(np.full((384, 384), 0.001, "float32"))

    def on(count):
        streams = [device.stream() for _ in range(count)]

        async def run():
            for number in range(96):
                ops.matmul(x, x, stream=streams[number % count])
            await device.synchronize()

        return run

    work = "matrix products spread over 6 streams"
    return await cost(work, on(6), on(1), baseline_name="on one", ceiling=1.3, per=96, rounds=21)


class Connection:
    """The least of an HTTP client, so as to leave the cores to the server."""

    def __init__(self, stream):
        self._stream = stream

    async def fetch(self, path, body=b""):
        start = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\n"
        await self._stream.send_all(f"{start}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        received = b""
        while chunk := await self._stream.receive_some():
            received += chunk
            head, ended, content = received.partition(b"\r\n\r\n")
            if ended and len(content) == int(re.search(rb"content-length: (\d+)", head)[1]):
                assert head.startswith(b"HTTP/1.1 200"), received
                return content
        raise ConnectionError("The server closed the connection.")


@contextlib.asynccontextmanager
async def connect(port):
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        yield Connection(stream)


@contextlib.contextmanager
def serving(arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], **pipes) as process:
        try:
            yield int(process.stdout.readline().rpartition(b":")[2])
        finally:
            process.kill()


def queries(count=1000):
    """One text each, of 3 to 150 words: most are short, as sentences are."""
    chance = random.Random(0)
    words = __doc__.lower().split()
    lengths = (min(150, 3 + int(chance.lognormvariate(2.5, 0.7))) for _ in range(count))
    texts = (" ".join(chance.choices(words, k=length)) for length in lengths)
    return [json.dumps({"texts": [text]}).encode() for text in texts]


@attrs.define
class Round:
    seconds: float = 0
    latencies: list = attrs.field(factory=list)
    health: list = attrs.field(factory=list)

    @property
    def throughput(self):
        return len(self.latencies) / self.seconds


async def load(port, bodies):
    """Each client sends its next request when it has the last one's answer."""
    measured, start = Round(), time.perf_counter()

    async def client(path, bodies, times, pause):
        async with connect(port) as connection:
            for body in bodies:
                if (sent := time.perf_counter()) > start + ROUND_SECONDS:
                    return
                await connection.fetch(path, body)
                times.append(time.perf_counter() - sent)
                await trio.sleep(pause)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(client, "/health", [b""] * 1000, measured.health, 0.01)
        for number in range(CLIENTS):
            nursery.start_soon(
                client, "/embed", bodies[number::CLIENTS] * 99, measured.latencies, 0
            )
    measured.seconds = time.perf_counter() - start
    return measured


def p99_ms(rounds, field):
    return np.percentile([each for one in rounds for each in getattr(one, field)], 99) * 1e3


async def measure_servers():
    bodies = queries()
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(serving(each)) for name, each in SERVERS.items()}
        answers = []
        for port in ports.values():
            async with connect(port) as connection:
                answers.append(json.loads(await connection.fetch("/embed", bodies[0])))
            np.testing.assert_allclose(answers[-1]["embeddings"], answers[0]["embeddings"], 0, 1e-4)
        results = {name: [] for name in ports}
        for number in range(ROUNDS + 1):
            for name in ports if number % 2 else reversed(ports):
                results[name].append(await load(ports[name], bodies))
    return {name: rounds[1:] for name, rounds in results.items()}


async def service_rows():
    results = await measure_servers()
    ours = results.pop("millstream")
    rates, p99 = [each.throughput for each in ours], p99_ms(ours, "latencies")
    found = []
    for name, theirs in results.items():
        target = 1 if name == "batched" else None
        their_rates, their_p99 = [each.throughput for each in theirs], p99_ms(theirs, "latencies")
        rate, their_rate = median_round(rates, their_rates)
        found += [
            Row(
                f"service throughput, {CLIENTS} clients",
                rate / their_rate,
                f"x {name} NumPy",
                f"{rate:.0f} against {their_rate:.0f} a second",
                floor=target,
            ),
            Row(
                "service p99 latency",
                p99 / their_p99,
                f"x that of {name} NumPy",
                f"{p99:.0f} ms against {their_p99:.0f} ms",
                ceiling=target,
            ),
        ]
    peers = ", ".join(f"{name} {p99_ms(each, 'health'):.1f} ms" for name, each in results.items())
    return [
        *found,
        Row("health check p99 meanwhile", p99_ms(ours, "health"), "ms", peers, ceiling=10),
    ]
