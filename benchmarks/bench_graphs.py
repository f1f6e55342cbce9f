"""Graphs, and large elementwise work, against NumPy and numexpr."""

import functools

import numexpr
import numpy as np
from harness import speedup

import millstream as ms
from millstream import ops
from millstream.scheduler.blas import usable_cores

KERNELS = 1_000
LARGE = 16 << 20


async def small_kernels(stream):
    """NumPy writes in place, and so allocates nothing. The graph makes a thousand temporaries."""
    x, y, total = np.ones(16), np.ones(16), np.empty(16)
    on_device = stream.upload(x), stream.upload(y)

    @ms.graph
    def chain(x, y):
        for _ in range(KERNELS):
            x = x + y
        return x

    async def ours():
        await stream.submit(chain, *on_device)

    def bare():
        add = np.add
        add(x, y, out=total)
        for _ in range(KERNELS - 1):
            add(total, y, out=total)

    work = "replay of 1,000 small kernels that aren't fused"
    return await speedup(work, ours, bare, peer_name="NumPy", floor=0.6, per=KERNELS, rounds=201)


def expression(library, a, b, c):
    return library.maximum((a * b + c) * a - b, c) + a


async def large_work(stream):
    arrays = a, b, c = [np.random.default_rng(seed).random(LARGE, "float32") for seed in range(3)]
    buffers = [stream.upload(each) for each in arrays]
    graph = ms.graph(lambda a, b, c: expression(ops, a, b, c))
    np.testing.assert_array_equal(await graph(*buffers).numpy(), expression(np, *arrays))
    numexpr.set_num_threads(usable_cores())

    async def fused():
        await stream.submit(graph, *buffers)

    def with_numpy():
        expression(np, *arrays)

    def with_numexpr():
        numexpr.evaluate("maximum((a * b + c) * a - b, c) + a", {"a": a, "b": b, "c": c})

    work = "`maximum((a * b + c) * a - b, c) + a` on 16M float32, as a graph"
    yield await speedup(work, fused, with_numpy, peer_name="NumPy", floor=2.5)
    yield await speedup(work, fused, with_numexpr, peer_name="numexpr", floor=1)

    for name, arity in ("add", 2), ("exp", 1):  # One is bound by memory, and one by arithmetic.
        eager = functools.partial(stream.submit, getattr(ops, name), *buffers[:arity])
        plain = functools.partial(getattr(np, name), *arrays[:arity])
        work = f"one eager `{name}` of 16M float32 on an idle device"
        yield await speedup(work, eager, plain, peer_name="NumPy", floor=1.5)


async def dense_layers(stream):
    random = np.random.default_rng(0)
    x = random.random((256, 256), "float32")
    layers = [(random.random(x.shape, "float32") / 128, np.ones(256, "float32")) for _ in range(4)]
    on_device = [(stream.upload(w), stream.upload(b)) for w, b in layers]
    batch = stream.upload(x)

    def forward(library, x, layers):
        for w, b in layers:
            x = library.maximum(x @ w + b, 0)
        return x

    graph = ms.graph(lambda x: forward(ops, x, on_device))

    async def ours():
        await stream.submit(graph, batch)

    work = "four dense layers of 256 by 256, as a graph"
    return await speedup(work, ours, lambda: forward(np, x, layers), peer_name="NumPy", rounds=101)


async def rows():
    async with ms.open_device() as device:
        stream = device.default_stream
        yield await small_kernels(stream)
        async for row in large_work(stream):
            yield row
        yield await dense_layers(stream)
