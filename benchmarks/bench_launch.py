"""The cost of a launch on the spot, parallel streams, and the loop's punctuality."""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask.threaded
import mlx.core as mlx
import numpy as np
from harness import Row, cost, lateness, speedup
from small_adds import CALLS, Ours, Peers, hold
from threadpoolctl import threadpool_limits

import millstream as ms
from millstream import ops


async def rows():
    for suite in (on_the_spot, punctuality, deep_queue, matmuls):
        async with ms.open_device() as device:
            async for row in suite(device):
                yield row


async def on_the_spot(device):
    ours = Ours(device)
    a, b = np.zeros(16, "float32"), np.ones(16, "float32")
    on_mlx = mlx.array(a), mlx.array(b), mlx.new_stream(mlx.cpu)

    def with_mlx():
        total, step, stream = on_mlx
        for _ in range(CALLS):
            total = mlx.add(total, step, stream=stream)
        mlx.eval(total)

    def with_dask():
        graph = {"b": b, "sum0": a}
        graph |= {f"sum{i + 1}": (np.add, f"sum{i}", "b") for i in range(CALLS)}
        dask.threaded.get(graph, f"sum{CALLS}")

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        peers = Peers(one, other)
        pool, pools = "ThreadPoolExecutor(1)", "two executors"
        for work, mine, peer, name, floor in [
            ("adds with `out=`, on an idle device", ours.in_place, peers.executor, pool, 4),
            ("the same", ours.in_place, with_mlx, "MLX", 2),
            ("the same", ours.in_place, with_dask, "Dask's threaded scheduler", None),
            ("allocating each output", ours.allocating, peers.executor_allocating, pool, 3),
            ("alternating between two streams", ours.alternating, peers.executors, pools, 4),
        ]:
            yield await speedup(work, mine, peer, peer_name=name, floor=floor, per=CALLS)


async def matmuls(device, count=20):
    matrix = np.random.default_rng(0).random((512, 512), "float32")
    streams = [device.stream(), device.stream()]
    operands = [(stream.upload(matrix), device.empty((512, 512), "float32")) for stream in streams]
    arrays = [(matrix.copy(), np.empty_like(matrix)) for _ in streams]

    async def ours():
        for _ in range(count):
            for stream, (x, out) in zip(streams, operands, strict=True):
                ops.matmul(x, x, out=out, stream=stream)
        await device.synchronize()

    def multiply(x, out):
        for _ in range(count):
            np.matmul(x, x, out=out)

    def bare():
        threads = [threading.Thread(target=multiply, args=pair) for pair in arrays]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    with threadpool_limits(1):
        work = "512x512 matmuls on two streams"
        yield await speedup(work, ours, bare, peer_name="two threads", floor=0.9, per=2 * count)


async def punctuality(device):
    stream = device.stream()
    x = stream.upload(np.zeros(16, "float32"))
    idle, flooded = [], []
    for _ in range(5):
        idle += await lateness(lambda late: len(late) < 100)
        release = hold(stream)
        for _ in range(100_000):
            ops.add(x, x, out=x, stream=stream)
        end = stream.record()
        release()
        flooded += await lateness(lambda late, end=end: not end.done())
    idle, flooded = statistics.median(idle), statistics.median(flooded)
    work = "a 1 ms timer's extra lateness while a worker drains tiny kernels"
    yield Row(work, flooded - idle, "ms", f"{flooded:.2f} ms against {idle:.2f} ms", ceiling=1)


async def deep_queue(device):
    stream = device.stream()
    x = stream.upload(np.zeros(16, "float32"))

    async def per_task(depth):
        start = time.perf_counter()
        release = hold(stream)
        for _ in range(depth):
            ops.add(x, x, out=x, stream=stream)
        release()
        await stream.synchronize()
        return (time.perf_counter() - start) / depth

    yield await cost(
        "a task, with 1,000,000 queued",
        lambda: per_task(1_000_000),
        lambda: per_task(10_000),
        baseline_name="with 10,000",
        ceiling=1.5,
        rounds=3,
    )
