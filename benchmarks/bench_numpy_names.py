"""What it costs to reach the ops through NumPy's own names."""

from functools import partial

import numpy as np
from harness import cost

import millstream as ms
from millstream import ops

CALLS = 1000


def k_means(points, k=8, rounds=5):
    centres = points[:k]
    for _ in range(rounds):
        distances = np.linalg.norm(points[:, None] - centres, axis=-1)
        members = np.argmin(distances, axis=1)[:, None] == np.arange(k)
        counts = np.maximum(np.sum(members, axis=0), 1)
        centres = np.dot(members.T, points) / counts[:, None]
    return centres


def mandelbrot(points, rounds=40):
    z, counts = np.zeros_like(points), np.zeros_like(points, int)
    for count in range(rounds):
        near = abs(z) < 2
        counts[near] = count
        z[near] = z[near] ** 2 + points[near]
    return counts


async def rows():
    async with ms.open_device() as device:
        x = device.zeros((4, 4), "float32")

        def launches(function, *args, **keywords):
            async def launch():
                for _ in range(CALLS):
                    function(*args, **keywords)
                await device.synchronize()

            return launch

        for name, args, keywords in [("add", (x, x), {}), ("sum", (x,), {"axis": 0})]:
            pair = (launches(getattr(each, name), *args, **keywords) for each in (np, ops))
            work = f"`np.{name}` on a small buffer"
            yield await cost(work, *pair, baseline_name=f"of `ops.{name}`", per=CALLS)

        cloud = np.random.default_rng(0).normal(size=(10_000, 8))
        plane = np.linspace(-2, 1, 250) + 1j * np.linspace(-1, 1, 250)[:, None]
        for name, function, points in [
            ("an unchanged k-means on 10,000 points", k_means, cloud),
            ("a Mandelbrot set of 250x250 by masks", mandelbrot, plane),
        ]:
            buffer = device.default_stream.upload(points)
            for form, run in [("eagerly", function), ("as a graph", ms.graph(function))]:
                pair = partial(_awaited, run, buffer), partial(function, points)
                yield await cost(f"{name}, {form}", *pair, baseline_name="on arrays")


def _awaited(run, buffer):
    return run(buffer).numpy()
