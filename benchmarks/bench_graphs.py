"""Graphs, and large elementwise work, against NumPy, numexpr and Numba."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numba
import numexpr
import numpy as np
from harness import Row, duration, interleave, median_round, speedup

import millstream as ms
from millstream import ops
from millstream.scheduler.backends.blas import usable_cores

KERNELS = 1_000
LARGE = 16 << 20


def products(library, x):
    for _ in range(KERNELS // 2):
        x = library.tanh(x @ x)
    return x


def square(side):
    return np.random.default_rng(0).random((side, side), "float32")


async def small_adds(stream):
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

    work = "replay of 1,000 adds of 16 elements"
    return await speedup(work, ours, bare, peer_name="NumPy", floor=5, per=KERNELS, rounds=201)


async def small_products(stream, side, floor):
    x = square(side)
    graph, on_device = ms.graph(lambda x: products(ops, x)), stream.upload(x)
    np.testing.assert_array_equal(await graph(on_device).numpy(), products(np, x))
    ours, bare = functools.partial(stream.submit, graph, on_device), lambda: products(np, x)
    work = f"replay of 500 `tanh(x @ x)` of {side} by {side}"
    return await speedup(work, ours, bare, peer_name="NumPy", floor=floor, per=KERNELS, rounds=201)


async def two_streams(device, replays=40):
    graph, x = ms.graph(lambda x: products(ops, x)), device.default_stream.upload(square(16))

    def on(count):
        streams = [device.stream() for _ in range(count)]

        async def run():
            for number in range(replays):
                graph(x, stream=streams[number % count])
            await device.synchronize()

        return run

    work = "those replays of 16 by 16, on two streams"
    return await speedup(work, on(2), on(1), peer_name="one stream", floor=1.6, per=replays)


async def new_shapes(stream):
    """Each round has lengths of its own, and each launch is on a slice, as the peer's is."""
    values = np.ones(1 << 16, "float32")
    x, lengths = stream.upload(values), [iter(range(16, len(values))) for _ in range(2)]

    async def ours():
        for length in itertools.islice(lengths[0], 200):
            part = x[:length]
            ops.add(part, part)
        await stream.synchronize()

    def peer():
        for length in itertools.islice(lengths[1], 200):
            part = values[:length]
            future = pool.submit(np.add, part, part)
        future.result()

    with ThreadPoolExecutor(1) as pool:
        work = "an `add` on a length never seen before"
        return await speedup(
            work, ours, peer, peer_name="ThreadPoolExecutor(1)", floor=0.4, per=200
        )


@numba.njit(parallel=True)
def compiled_expression(a, b, c, out):
    for i in numba.prange(len(a)):
        out[i] = max((a[i] * b[i] + c[i]) * a[i] - b[i], c[i]) + a[i]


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
    yield await speedup(work, fused, with_numpy, peer_name="NumPy", floor=4)
    yield await speedup(work, fused, with_numexpr, peer_name="numexpr", floor=1)
    # It is given its output, as the graph is by the pool.
    with_numba = functools.partial(compiled_expression, *arrays, out := np.empty_like(a))
    yield await speedup(work, fused, with_numba, peer_name="Numba")
    np.testing.assert_array_equal(out, expression(np, *arrays))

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
    return await speedup(
        work, ours, lambda: forward(np, x, layers), peer_name="NumPy", floor=1, rounds=101
    )


class Dense:
    def __init__(self, device):
        self.w, self.b, self.slope = device.zeros((4, 4)), device.zeros(4), 0.1

    def __call__(self, x):
        y = x @ self.w + self.b
        return np.maximum(y, self.slope * y)


async def guards(device, calls=200):
    """Both graphs have the same one step, but only one of them could reach the model's layers."""
    layers, x = [Dense(device) for _ in range(100)], device.zeros((1, 4))

    def forward(x, depth):
        for layer in layers[:depth]:
            x = layer(x)
        return x + 1

    def repeated(graph):
        async def run():
            for _ in range(calls):
                graph(x, 0)
            await device.synchronize()

        return run

    checked, bare = ms.graph(forward), ms.graph(lambda x, depth: x + 1)
    more, less = median_round(*await interleave(repeated(checked), repeated(bare), rounds=51))
    assert checked.recordings == 1
    detail = f"{duration(more, calls)} against {duration(less, calls)}"
    work = "checking a model of 100 layers"
    return Row(work, (more - less) / calls * 1e6, "µs a call", detail, ceiling=30)


async def rows():
    async with ms.open_device() as device:
        stream = device.default_stream
        yield await small_adds(stream)
        for side, floor in (4, 5), (16, 5), (32, None):
            yield await small_products(stream, side, floor)
        yield await two_streams(device)
        yield await guards(device)
        yield await new_shapes(stream)
        yield await dense_layers(stream)
        async for row in large_work(stream):
            yield row
